"""What a batch is expected to take: the profile, corrected by the batches that ran."""

from workers.scheduling.knobs import Knobs
from workers.scheduling.profile import Profile

# How much of each running estimate the newest batch replaces.
_NEWEST = 0.05
# Real batches vary, and an answer has yet to travel. A deadline is met with this much to spare.
_SPARE_SHARE = 0.3
_SPARE_MS = 5
_ROUNDING_MS = 1e-6


def padded_size(sizes: list[int], knobs: Knobs) -> int:
    """Grouped by length, no input is padded to a longer one, so a batch costs as its mean does."""
    return round(sum(sizes) / len(sizes)) if knobs.group_by_length else max(sizes)


class Timing:
    def __init__(self, profile: Profile | None, *, exact: bool) -> None:
        self.profile = profile
        self.slowdown = 1.0  # Measured batch time over the profile's.
        self.padded_size = 0.0  # What a request is typically padded to. 0 until a batch has left.
        self.ms_per_size = 1e-6  # Device time for each unit of input, as it is billed.
        self.has_measured = False
        self._exact = exact

    def batch_ms(self, batch_size: int, input_size: int) -> float:
        if self.profile is None:
            return 0
        return self.profile.latency_ms(batch_size, input_size) * self.slowdown

    def with_spare_ms(self, batch_ms: float) -> float:
        if self._exact:
            return batch_ms + _ROUNDING_MS
        return batch_ms * (1 + _SPARE_SHARE) + _SPARE_MS

    def saw_padding(self, padded_size: int, batch_size: int) -> None:
        share = 1 - (1 - _NEWEST / 4) ** batch_size if self.padded_size else 1
        self.padded_size += (padded_size - self.padded_size) * share

    def saw_work(self, total_size: int, device_ms: float) -> None:
        share = _NEWEST if self.has_measured else 1
        self.ms_per_size += (device_ms / total_size - self.ms_per_size) * share
        self.has_measured = True

    def saw_batch(self, batch_size: int, padded_size: int, took_ms: float) -> None:
        expected_ms = self.batch_ms(batch_size, padded_size)
        if expected_ms > 0:
            # One stall is not the new speed.
            self.slowdown *= 1 + (min(took_ms / expected_ms, 3) - 1) * _NEWEST
