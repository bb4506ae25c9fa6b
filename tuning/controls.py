"""How pools are tuned: the mode, the waits, pausing, and the settings that all pools share."""

from collections.abc import Mapping
from typing import Any

from django.db import transaction
from django.utils import timezone

from tenants import audit
from tenants.access import Actor, Role
from tenants.errors import Invalid, unknown
from tuning.hours import parse_hours
from tuning.models import Mode, Tuner, TuningSettings
from workers.models import Pool

_YEAR_S = 366 * 86_400
_RANGES = {"cooldown_s": (0, _YEAR_S), "observe_s": (0, _YEAR_S), "min_requests": (0, 10**9)}
TUNING_FIELDS = ("mode", *_RANGES, "auto_hours")


def tuning_fields(pool: Pool) -> dict[str, Any]:
    """The pool's `tuning` block, as in the YAML."""
    tuner = getattr(pool, "tuner", None) or Tuner(pool=pool)
    return {name: getattr(tuner, name) for name in TUNING_FIELDS} | {"mode": str(tuner.mode)}


@transaction.atomic
def configure(pool: Pool, fields: Mapping[str, Any], *, by: Actor) -> None:
    """Set some of the pool's `tuning` block. The rest stays."""
    by.require(Role.ADMIN)
    if not isinstance(fields, Mapping):
        raise Invalid("tuning must be a mapping, such as {mode: approve}.", "tuning")
    pool.tuner = Tuner.of(pool)
    checked = {name: _checked(name, value) for name, value in fields.items()}
    _save(pool.tuner, checked, by, "tuning.updated", f"pool:{pool}")


@transaction.atomic
def set_paused(pool: Pool | None, paused: bool, *, by: Actor) -> None:
    """Pause one pool's tuner, or with None all. A rollback still happens while it is paused."""
    by.require(Role.OPERATOR)
    row = Tuner.of(pool) if pool else _stored_settings()
    action = "tuning.paused" if paused else "tuning.resumed"
    _save(row, {"paused": paused}, by, action, f"pool:{pool}" if pool else "tuning:all")


@transaction.atomic
def update_settings(fields: Mapping[str, Any], *, by: Actor) -> None:
    """`proposer_may_approve`, and `thresholds`: any of the findings' thresholds, by name."""
    by.require(Role.ADMIN)
    row = _stored_settings()
    checked = dict(fields)
    for name, value in fields.items():
        if name == "thresholds":
            checked[name] = row.thresholds | _checked_thresholds(value)
        elif name != "proposer_may_approve":
            raise Invalid(unknown("field", name, ["proposer_may_approve", "thresholds"]), name)
        elif not isinstance(value, bool):
            raise Invalid(f"{name} must be true or false.", name)
    _save(row, checked, by, "tuning.updated", "tuning:all")


def cooldown_left_s(pool: Pool) -> float:
    tuner = Tuner.objects.filter(pool=pool).first()
    if not tuner or not tuner.knob_written_at:
        return 0
    return max(0, tuner.cooldown_s - (timezone.now() - tuner.knob_written_at).total_seconds())


def _stored_settings() -> TuningSettings:
    return TuningSettings.objects.get_or_create(pk=1)[0]


def _save(
    row: Tuner | TuningSettings, values: dict[str, Any], by: Actor, action: str, subject: str
) -> None:
    changed = {name: value for name, value in values.items() if getattr(row, name) != value}
    if changed:
        for name, value in changed.items():
            setattr(row, name, value)
        row.save(update_fields=changed)
        audit.record(by, action, subject, **changed)


def _checked(name: str, value: Any) -> Any:
    field = f"tuning.{name}"
    if name == "mode":
        value = Mode.OFF.value if value is False else value  # YAML reads a bare `off` as False.
        if value not in Mode.values:
            raise Invalid(unknown("mode", value, Mode.values), field)
        return str(value)
    if name == "auto_hours":
        if value and not (isinstance(value, str) and parse_hours(value)):
            raise Invalid('auto_hours must be a span such as "09:00-17:00", or empty.', field)
        return value or ""
    if name not in _RANGES:
        raise Invalid(unknown("tuning field", name, TUNING_FIELDS), field)
    low, high = _RANGES[name]
    if type(value) not in (int, float) or not low <= value <= high or value != int(value):
        raise Invalid(f"{name} must be a whole number from {low} to {high:,}.", field)
    return int(value)


def _checked_thresholds(values: Any) -> dict[str, float]:
    from dataclasses import fields

    from tuning.engine.findings import Thresholds

    if not isinstance(values, Mapping):
        raise Invalid("thresholds must be a mapping of names to numbers.", "thresholds")
    names = [threshold.name for threshold in fields(Thresholds)]
    for name, value in values.items():
        if name not in names:
            raise Invalid(unknown("threshold", name, names), f"thresholds.{name}")
        if type(value) not in (int, float) or not 0 <= value <= 10**9:
            raise Invalid(f"{name} must be a number from 0 up.", f"thresholds.{name}")
    return dict(values)
