"""Learn a profile from the batches that a model serves, when it has no example input."""

from dataclasses import dataclass

import numpy as np

from workers.scheduling.profile import Point, Profile

# A kind of batch is a running mean of about this many, so that the profile follows the model.
_REMEMBERED = 50
# The terms of `latency = a + b * inputs + c * inputs * size`, simplest fit first.
_FITS = ([0], [1], [0, 1], [2], [0, 2], [1, 2], [0, 1, 2])
_BETTER = 0.7


@dataclass
class _Kind:
    """Batches of about one number of inputs and one input size."""

    seen: int = 0
    batch_size: float = 0
    input_size: float = 0
    latency_ms: float = 0


class Learner:
    def __init__(self, earlier: Profile | None = None) -> None:
        self._kinds: dict[tuple[int, int], _Kind] = {}
        for point in earlier.points if earlier else ():
            self.add(point.batch_size, point.input_size, point.latency_ms)

    def add(self, batch_size: int, input_size: int, latency_ms: float) -> None:
        key = (batch_size.bit_length(), input_size.bit_length())
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
        if kind.seen < 3 and kind.latency_ms > 4 * latency_ms:
            kind.seen = 0  # A model's first calls are often its slowest by far.
        kind.seen = min(kind.seen + 1, _REMEMBERED)
        kind.batch_size += (batch_size - kind.batch_size) / kind.seen
        kind.input_size += (input_size - kind.input_size) / kind.seen
        kind.latency_ms += (max(latency_ms, 0.001) - kind.latency_ms) / kind.seen

    def profile(self) -> Profile | None:
        """It spans only the sizes that were seen. None until a batch has run."""
        kinds = list(self._kinds.values())
        if not kinds:
            return None
        fixed, per_input, per_size = _fit(kinds)
        return Profile(
            Point(inputs, fixed + per_input * inputs + per_size * inputs * size, size)
            for inputs in _ends([kind.batch_size for kind in kinds])
            for size in (_ends([kind.input_size for kind in kinds]) if per_size else [1])
        )


def _fit(kinds: list[_Kind]) -> list[float]:
    """Least squares of the relative error, with no negative term and none that adds little."""
    weights = np.array([kind.seen**0.5 for kind in kinds])
    terms = np.array([[1, k.batch_size, k.batch_size * k.input_size] for k in kinds])
    terms *= (weights / [kind.latency_ms for kind in kinds])[:, None]
    best, least_error = np.zeros(3), np.inf
    for used in _FITS:
        values = np.linalg.lstsq(terms[:, used], weights)[0]
        error = np.linalg.norm(terms[:, used] @ values - weights) / np.linalg.norm(weights)
        if len(used) <= len(kinds) and (values > 0).all() and error + 0.01 < _BETTER * least_error:
            best, least_error = np.zeros(3), error
            best[used] = values
    return best.tolist()


def _ends(values: list[float]) -> set[int]:
    return {round(min(values)), round(max(values))}
