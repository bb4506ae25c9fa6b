"""Tell an overload, which calls for shedding, from a burst, which drains by itself."""

from math import inf

_SUSTAINED_MS = 1000
_GROWTH = 1.5


class Overload:
    """A pool is overloaded once it has been late for a second and its backlog still grows.

    A burst's backlog shrinks, and that of callers who wait for each answer stays level. Both are
    served late instead of shed.
    """

    def __init__(self) -> None:
        self.turned_away = 0  # Requests that met a full queue are backlog that it could not hold.
        self._late_since_ms: float | None = None
        self._last_late_ms = -inf
        self._first_backlog = 0
        self._peak_backlog = 0
        self._sheds_until_ms = -inf

    def sheds(self, now_ms: float) -> bool:
        return now_ms < self._sheds_until_ms

    def saw_late(self, now_ms: float, depth: int, batch_size: int, batch_ms: float) -> None:
        """The batch formed at `now_ms` met a request that can no longer be on time."""
        sustained_ms = max(_SUSTAINED_MS, 4 * batch_ms)
        if self._late_since_ms is None or now_ms - self._last_late_ms > sustained_ms:
            self._late_since_ms = now_ms
            self._first_backlog = self._peak_backlog = depth
            self.turned_away = 0
        self._last_late_ms = now_ms
        backlog = depth + self.turned_away
        grows = backlog > max(self._peak_backlog, _GROWTH * self._first_backlog + batch_size)
        self._peak_backlog = max(self._peak_backlog, backlog)
        if self.sheds(now_ms) or (grows and now_ms - self._late_since_ms >= sustained_ms):
            self._sheds_until_ms = now_ms + sustained_ms

    def saw_empty(self) -> None:
        self._late_since_ms = None
