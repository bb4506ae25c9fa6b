"""The Open Inference Protocol's gRPC messages, as far as the gateway reads or writes them.

They are built from this table, so that there is no generated code to keep in step with protobuf.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

_NAMED = {1: "string name", 2: "string version"}
_TENSOR = {1: "string name", 2: "string datatype", 3: "int64[] shape"}
_MESSAGES = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {1: "bool live"},
    "ServerReadyRequest": {},
    "ServerReadyResponse": {1: "bool ready"},
    "ServerMetadataRequest": {},
    "ServerMetadataResponse": {**_NAMED, 3: "string[] extensions"},
    "ModelReadyRequest": _NAMED,
    "ModelReadyResponse": {1: "bool ready"},
    "ModelMetadataRequest": _NAMED,
    "ModelMetadataResponse": {
        1: "string name",
        2: "string[] versions",
        3: "string platform",
        4: "Tensor[] inputs",
        5: "Tensor[] outputs",
    },
    "ModelInferRequest": {
        1: "string model_name",
        3: "string id",
        5: "Tensor[] inputs",
        6: "Wanted[] outputs",
        7: "bytes[] raw_input_contents",
    },
    "ModelInferResponse": {
        1: "string model_name",
        2: "string model_version",
        3: "string id",
        5: "Tensor[] outputs",
        6: "bytes[] raw_output_contents",
    },
    "Wanted": {1: "string name"},
    "Tensor": {**_TENSOR, 5: "Contents contents"},
    "Contents": {
        1: "bool[] bool_contents",
        2: "int32[] int_contents",
        3: "int64[] int64_contents",
        4: "uint32[] uint_contents",
        5: "uint64[] uint64_contents",
        6: "float[] fp32_contents",
        7: "double[] fp64_contents",
        8: "bytes[] bytes_contents",
    },
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="v2.proto", package="inference", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            kind, field_name = declaration.split()
            label = "LABEL_REPEATED" if kind.endswith("[]") else "LABEL_OPTIONAL"
            kind = kind.removesuffix("[]")
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=number, label=label, **typed)
    # A pool of their own, as a client library in the same process defines the same names.
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name.removeprefix("inference."): made for name, made in classes.items()}


MESSAGES = _classes()
