"""How large a batch may be after one ran out of memory."""

from math import inf

# Memory may have been short only for a while, so the full size is tried again after this long.
_LOWERED_FOR_MS = 600_000


class MemoryLimit:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._limit = 0
        self._until_ms = -inf

    def ran_out(self, batch_size: int, now_ms: float) -> None:
        if batch_size == 1:
            self.forget()  # One input is too large, which says nothing against batches.
        else:
            self._limit = self.usable_batch((batch_size + 1) // 2, now_ms)
            self._until_ms = now_ms + _LOWERED_FOR_MS

    def usable_batch(self, max_batch: int, now_ms: float) -> int:
        return min(max_batch, self._limit) if now_ms < self._until_ms else max_batch
