"""What a replica is told when it starts."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from workers.runtime.protocol import Hello


@dataclass(frozen=True)
class Launch:
    """It travels on standard input, where no other user can read the secret.

    Each later line there is the URL of the gateway that the replica is to move to.
    """

    gateway_url: str
    hello: Hello
    model: dict[str, Any]
    # "measure" before taking traffic, "learn" from the batches served, or "keep" the stored one.
    profile: str = "keep"
    model_path: list[str] = field(default_factory=list)
    allow_remote_code: bool = False
    allow_pickle: bool = False
    tls_ca: str = ""

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> "Launch":
        fields = json.loads(line)
        return cls(**fields | {"hello": Hello(*fields["hello"])})
