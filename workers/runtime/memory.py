"""How much memory a replica uses on its device."""

import sys
import time

import psutil

MIB = 2**20
_FRESH_S = 0.5


class MemoryMeter:
    """On a GPU, the peak that torch allocated. On a CPU, the resident set of the process."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._read_again_at = 0.0
        self._last_mib = 0.0

    def peak_mib(self) -> float:
        """Since the last reading."""
        torch = sys.modules.get("torch")  # Never imported for a model that does without it.
        if torch is None or not torch.cuda.is_initialized():
            return round(self._process.memory_info().rss / MIB, 1)
        # A CUDA graph's working memory is reserved, but counts as allocated only during capture.
        peak = max(torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        return round(peak / MIB, 1)

    def recent_peak_mib(self) -> float:
        """Cheap enough to ask after every batch."""
        now = time.monotonic()
        if now >= self._read_again_at:
            self._read_again_at, self._last_mib = now + _FRESH_S, self.peak_mib()
        return self._last_mib
