"""The clock of queues and latencies. Unlike the time of day, it is never set back."""

from time import monotonic


def now_ms() -> float:
    return monotonic() * 1000
