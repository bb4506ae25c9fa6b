"""Where models may come from, and how replicas run on this host."""

import os
from pathlib import Path

from controlplane.settings.variables import count, setting, switch


def _folders(text: str) -> list[Path]:
    return [Path(name).expanduser().resolve() for name in text.split(os.pathsep) if name]


MODEL_PATH: list[Path] = setting("MODEL_PATH", [], _folders)
ALLOW_REMOTE_CODE = setting("ALLOW_REMOTE_CODE", False, switch)
ALLOW_PICKLE = setting("ALLOW_PICKLE", False, switch)

# Fixed, not a share of the cores: a profile must stay true as replicas come and go.
REPLICA_THREADS = setting("REPLICA_THREADS", 1, count)
# What replicas on the CPU may take together. By default, all that the host or container has.
CPU_MEMORY_MIB: int | None = setting("CPU_MEMORY_MIB", None, count)

JOB_RESULTS_DAYS = setting("JOB_RESULTS_DAYS", 7, count)
