"""How a replica tells its supervisor what it is doing."""

import json
import mmap
import os
import struct
import time
from typing import Any

_MOMENT = struct.Struct("d")


class Reporter:
    """Writes one JSON object a line. Each names only the facts that changed."""

    def __init__(self, descriptor: int) -> None:
        self._pipe = os.fdopen(descriptor, "w", buffering=1)

    def __call__(self, **facts: Any) -> None:
        self._pipe.write(json.dumps(facts) + "\n")


class Pulse:
    """When the replica's loop last moved, in memory that both processes map.

    It costs a batch no system call, and can be read while a hung model holds the interpreter.
    """

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _MOMENT.size)
        self._memory = mmap.mmap(descriptor, _MOMENT.size)

    def beat(self, rest_s: float = 0) -> None:
        """`rest_s` is how long the loop is about to wait on purpose."""
        # One copy: `pack_into` clears the memory first, and a reader could see that.
        self._memory[:] = _MOMENT.pack(time.monotonic() + rest_s)

    def silent_s(self) -> float:
        (moved_at,) = _MOMENT.unpack(self._memory[:])
        return time.monotonic() - moved_at if moved_at else 0

    def close(self) -> None:
        self._memory.close()
