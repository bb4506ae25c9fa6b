"""Knobs, values and durations in plain words."""

import json
from math import ceil
from typing import Any

from tuning.figures import Figures

_KNOBS = {"max_replicas": "the replica cap", "min_replicas": "the minimum replicas"}
_UNITS = {"_ms": " ms", "_s": " s"}


def move(knob: str, old: Any, new: Any) -> str:
    """Such as "Raise max batch from 1 to 16"."""
    suffix = next((suffix for suffix in _UNITS if knob.endswith(suffix)), "")
    name = _KNOBS.get(knob) or knob.removesuffix(suffix).replace("_", " ")
    if type(old) in (int, float) and type(new) in (int, float):
        verb = "Raise" if new > old else "Lower"
        return f"{verb} {name} from {old:g} to {new:g}{_UNITS.get(suffix, '')}"
    return f"Change {name} from {_value(old)} to {_value(new)}"


def outlook(now: Figures, predicted: Figures) -> str:
    """Such as "chat's p99 falls from 840 to 90 ms, at the same cost"."""
    return ", ".join(filter(None, [_latency(now, predicted), _cost(now, predicted)]))


def duration(seconds: float) -> str:
    minutes, rest = divmod(ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False) if value else "none"
    return str(value)


def _latency(now: Figures, predicted: Figures) -> str:
    """Of the tenant that comes nearest to its SLO, or furthest past it, before or after."""
    pairs = [
        (max(old, new) / figures["slo_ms"], slug, old, new)
        for slug, figures in predicted["tenants"].items()
        if slug in now["tenants"]
        and (old := now["tenants"][slug]["p99_ms"]) is not None
        and (new := figures["p99_ms"]) is not None
    ]
    if not pairs:
        return ""
    _, slug, old, new = max(pairs)
    if abs(new - old) <= 0.05 * old:
        return f"{slug}'s p99 stays near {_ms(new)} ms"
    return f"{slug}'s p99 {'falls' if new < old else 'rises'} from {_ms(old)} to {_ms(new)} ms"


def _cost(now: Figures, predicted: Figures) -> str:
    old, new = now["replicas"], predicted["replicas"]
    if not old or not new:
        return ""
    if abs(new - old) <= 0.02 * old:
        return "at the same cost"
    return f"at {abs(new / old - 1):.0%} {'more' if new > old else 'less'} cost"


def _ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
