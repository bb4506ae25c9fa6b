"""Carry an approved or reverted change to its target, and read it back.

Each step starts from the database and is safe to repeat, so a task that is lost, delivered twice
or killed halfway only delays the change.
"""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from tenants.access import TUNER
from tuning.models import Change
from tuning.states import State
from tuning.targets.base import Live, TargetError
from tuning.targets.registry import target_of
from tuning.transitions import lock, move, start_cooldown

PROPOSAL_LIFETIME = timedelta(days=7)
_WRITING = (State.APPLYING, State.ROLLING_BACK)


def expire_if_stale(change: Change) -> None:
    change.refresh_from_db()
    if _why_stale(change):
        with transaction.atomic():
            lock(change)
            if reason := _why_stale(change):
                move(change, State.EXPIRED, by=TUNER, reason=reason)


def write_now_if_instant(change: Change) -> None:
    if target_of(change.pool).writes_in_database:
        _write(change)


def advance(change: Change) -> None:
    """Take a change that is applying or rolling back as far as it can go now."""
    change.refresh_from_db()
    state = change.state
    if state not in _WRITING:
        return
    try:
        if not getattr(change, _written_field(change)):
            _write(change)
        live = target_of(change.pool).live(change, _value(change))
    except TargetError as error:
        _finish(change, state, error)
    else:
        if live:
            _finish(change, state, live)


def _why_stale(change: Change) -> str | None:
    if change.state != State.PROPOSED:
        return None
    if change.pool.archived_at:
        return "Its pool was archived."
    if target_of(change.pool).values().get(change.knob) != change.from_value:
        return f"{change.knob} no longer has the value that it would change."
    if timezone.now() - change.proposed_at > PROPOSAL_LIFETIME:
        return f"Nobody approved it within {PROPOSAL_LIFETIME.days} days."
    return None


def _write(change: Change) -> None:
    target_of(change.pool).write(change, _value(change))
    written = _written_field(change)
    setattr(change, written, timezone.now())
    change.save(update_fields=[written])


@transaction.atomic
def _finish(change: Change, state: str, outcome: Live | TargetError) -> None:
    lock(change)
    if change.state != state:
        return
    if isinstance(outcome, TargetError):
        move(change, State.FAILED, by=TUNER, reason=str(outcome))
    elif state == State.APPLYING and outcome.no_effect:
        move(change, State.KEPT, by=TUNER, reason=outcome.no_effect)
    elif state == State.APPLYING:
        move(change, State.OBSERVING, by=TUNER, observed_from=outcome.since)
        start_cooldown(change)
    else:
        move(change, State.ROLLED_BACK, by=TUNER, reason=change.reason)
        start_cooldown(change)


def _value(change: Change) -> Any:
    return change.to_value if change.state == State.APPLYING else change.from_value


def _written_field(change: Change) -> str:
    return "applied_at" if change.state == State.APPLYING else "rolled_back_at"
