import os
from typing import Any

import numpy as np
import triton_python_backend_utils as backend
from served import chosen


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.model = chosen()
        self.dtype = object if os.environ["BENCH_MODEL"] == "Nothing" else np.float32

    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = [backend.get_input_tensor_by_name(one, "input").as_numpy() for one in requests]
        outputs = self.model.predict([tensor[0, 0].decode() for tensor in tensors])
        arrays = [np.array(output, self.dtype).reshape(1, -1) for output in outputs]
        return [backend.InferenceResponse([backend.Tensor("output", array)]) for array in arrays]
