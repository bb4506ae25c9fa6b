"""Whether a change helped: what was measured after it, against a replay without it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from math import inf, sqrt

from tuning.engine import pressure
from tuning.engine.arrivals import Arrivals
from tuning.engine.candidates import differences
from tuning.engine.fleet import Counts
from tuning.engine.outcome import Outcome, Promise, Tally
from tuning.engine.predictions import Predictor
from tuning.engine.replay import Replay
from tuning.engine.search import harm
from tuning.engine.sizing import Deployment
from tuning.engine.twin import Twin
from tuning.engine.words import counted, listed, percent
from workers.scheduling.knobs import Knobs

FIRST_CHECK_REQUESTS = 1000
FEWEST_LATE = 5
WORSE = 1.5
# A gross breach is acted on at once: this many late, and this share of a tenant's requests.
GROSS_LATE = 20
GROSS_SHARE = 0.25
_DEVIATIONS = 3
_MOSTLY_LATE = 0.5
_CLEAR_POINTS = 0.1
_FEWEST_TO_COMPARE = 100
_BAD_LUCK = 1.03
_BETTER = 0.9
_DEARER = 1.1
_HISTORY_REQUESTS = 30_000
# Knobs that leave the replica count alone, so that the replay may follow the measured count.
_NOT_SCALING = {
    "batch_timeout_ms",
    "timeout_floor_ms",
    "tenant_timeouts_ms",
    "policy",
    "priority_watermark",
}


class Decision(StrEnum):
    WAIT = "wait"
    KEEP = "keep"
    ROLL_BACK = "roll_back"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Verdict:
    decision: Decision
    reason: str
    replayed: Outcome | None = None  # The same arrivals with the old knobs, where that was run.


@dataclass(frozen=True)
class Period:
    """What a pool did over some time."""

    tenants: Mapping[str, Tally] = field(default_factory=dict)
    replicas: float | None = None  # The mean.
    arrivals: Arrivals | None = None  # Refused ones too.
    ready: Counts = ()  # The count of ready replicas over that time, where it is known.

    def replayed(self, twin: Twin, knobs: Knobs, from_ms: float = -inf) -> Outcome | None:
        """On the replicas that it had; where those are not known, the autoscaler runs."""
        if not self.arrivals:
            return None
        replay = Replay(twin, self.arrivals)
        if self.ready:
            return replay.run(knobs, self.ready, from_ms)
        return Deployment(replay, knobs, round(self.replicas or 0) or None).run(replay, from_ms)


@dataclass(frozen=True)
class Observation:
    promises: Mapping[str, Promise]
    old: Knobs
    new: Knobs
    before: Period  # Just before the change.
    after: Period  # Since the new value was live and the older backlog had left.
    twin: Twin | None  # Calibrated on the time before. None when there is no trusted one.
    history: Sequence[Arrivals] = ()  # The long past, or its busiest and quietest stretches.
    min_requests: int = 10_000
    # Where the tallies of `after` begin. Its arrivals before that give the replay its backlog.
    from_ms: float = -inf
    is_observed: bool = False  # Whether `observe_s` has passed.
    is_out_of_time: bool = False  # Whether the cooldown has ended too.


def judge(observation: Observation) -> Verdict:
    case = _Case(observation)
    if reason := case.harm_done():
        return case.verdict(Decision.ROLL_BACK, reason)
    undecided = Decision.INCONCLUSIVE if observation.is_out_of_time else Decision.WAIT
    if not case.requests:
        return Verdict(
            undecided, "No request has arrived since the change, so nothing is known of it."
        )
    if case.requests < observation.min_requests:
        seen = (
            f"{case.requests:,} of the {observation.min_requests:,} requests that a verdict takes"
        )
        return Verdict(undecided, f"The pool has seen {seen}.")
    if not observation.is_observed:
        return Verdict(Decision.WAIT, "No harm so far; the observation has yet to end.")
    if reason := case.cost_wasted():
        return case.verdict(Decision.ROLL_BACK, reason)
    if reason := case.doubt():
        return case.verdict(undecided, reason)
    return case.verdict(Decision.KEEP, case.gain())


def guard(observation: Observation) -> Verdict | None:
    """The check that stays armed after a verdict. It replays only when a tenant is over budget."""
    case = _Case(observation)
    reason = case.harm_done()
    return case.verdict(Decision.ROLL_BACK, reason) if reason else None


def _is_clearly_worse(tally: Tally, other: Tally, late_share: float) -> bool:
    """Than `other`, which was in breach with `late_share` of its requests late."""
    chance = _DEVIATIONS * sqrt(max(late_share * (1 - late_share), 0.01) / tally.requests)
    if tally.late_share > WORSE * late_share + chance:
        return True
    # When most were late already, half as many again cannot be.
    if tally.requests < _FEWEST_TO_COMPARE or tally.late_share < late_share:
        return False
    is_slower = (tally.p50_ms or inf) > WORSE * (other.p50_ms or inf) and late_share > _MOSTLY_LATE
    return is_slower or tally.late_share > late_share + chance + _CLEAR_POINTS


class _Case:
    def __init__(self, observation: Observation) -> None:
        self._seen = seen = observation
        self.measured = self._outcome(seen.after)
        self.requests = sum(tally.requests for tally in self.measured.tenants.values())
        self._has_seen_enough = self.requests >= min(FIRST_CHECK_REQUESTS, seen.min_requests)

    def verdict(self, decision: Decision, reason: str) -> Verdict:
        if self._replayed is None:
            reason += (
                " There was no trusted twin to replay on, so this compares with the time before."
            )
        return Verdict(decision, reason, self._replayed)

    def harm_done(self) -> str | None:
        tenants = self.measured.tenants
        for slug in sorted(self.measured.breached, key=lambda slug: -tenants[slug].late_share):
            if self._is_clear_breach(slug) and self._is_worse(slug):
                return f"{self._on_time(slug)}."
        return None

    def cost_wasted(self) -> str | None:
        measured, baseline = self.measured, self._baseline
        if not baseline.replicas or measured.replicas <= _DEARER * baseline.replicas:
            return None
        if self._is_better():
            return None
        if with_change := self._replay_after(self._seen.new):
            # The rise must be the knob's doing, and of no use at the busiest time either.
            if with_change.replicas <= _DEARER * baseline.replicas:
                return None
            if any(
                harm(p.cautious(self._seen.new)) < _BETTER * harm(p.cautious(self._seen.old))
                for p in self._history
            ):
                return None
        elif not self._moves_the_count():
            return None
        return (
            f"The pool ran {counted(measured.replicas, 'replica')} against "
            f"{baseline.replicas:.3g} {self._otherwise}, and no SLO gained by it."
        )

    def doubt(self) -> str | None:
        seen, measured = self._seen, self.measured
        if measured.breached and not (self._is_better() or self._is_the_traffic_s_doing()):
            worst = max(measured.breached, key=lambda slug: measured.tenants[slug].late_share)
            return f"{self._on_time(worst)}: neither clearly better nor clearly worse."
        for past in self._history if seen.new != seen.old else ():
            if (new := past.expected(seen.new)).breached:
                old = past.expected(seen.old)
                if broken := new.breached - old.breached:
                    whose = listed(sorted(broken))
                    return f"No harm was seen, but earlier traffic would break the SLO of {whose}."
        return None

    def gain(self) -> str:
        measured, baseline = self.measured, self._baseline
        helped = [slug for slug in baseline.breached if slug in measured.tenants]
        if helped:
            best = max(
                helped,
                key=lambda s: baseline.tenants[s].late_share - measured.tenants[s].late_share,
            )
            return f"{self._on_time(best)}."
        if measured.breached:
            return f"{self._on_time(min(measured.breached))}, which is within the twin's error."
        held = f"Every SLO held over {self.requests:,} requests"
        if measured.replicas and measured.replicas * _DEARER < baseline.replicas:
            fewer = counted(measured.replicas, "replica")
            return f"{held}, on {fewer} against {baseline.replicas:.3g} {self._otherwise}."
        return f"{held}."

    def _is_better(self) -> bool:
        return harm(self.measured) < _BETTER * harm(self._baseline)

    def _is_the_traffic_s_doing(self) -> bool:
        """The old value would have missed the SLO as badly, and the new one holds on the past."""
        tenants = self.measured.tenants
        is_no_worse = all(
            _BETTER * tenants[slug].late_share <= self._at_worst(slug).late_share
            for slug in self.measured.breached
        )
        pasts = (past.expected(self._seen.new) for past in self._history)
        return is_no_worse and bool(self._history) and not any(past.breached for past in pasts)

    def _is_clear_breach(self, slug: str) -> bool:
        tally, seen = self.measured.tenants[slug], self._seen
        if tally.late >= GROSS_LATE and tally.late_share >= max(
            GROSS_SHARE, 2 * seen.promises[slug].budget
        ):
            return True
        if tally.late < FEWEST_LATE or not self._has_seen_enough:
            return False
        # Early on, one burst is a large share. It must have spent the whole observation's budget.
        to_come = 1 if seen.is_observed else max(1, seen.min_requests / self.requests)
        return tally.late > seen.promises[slug].allowed_late(round(tally.requests * to_come))

    def _is_worse(self, slug: str) -> bool:
        tally, promise = self.measured.tenants[slug], self._seen.promises[slug]
        other = self._at_worst(slug)
        anyway = self._late_anyway(slug, other.late_share)
        if anyway <= promise.budget:
            return tally.late_share > WORSE * anyway
        # It was in breach anyway. That gives no cause for haste, and it may lose if the pool gains.
        if not self._has_seen_enough or harm(self.measured) < harm(self._baseline):
            return False
        return _is_clearly_worse(tally, other, anyway)

    def _at_worst(self, slug: str) -> Tally:
        tallies = (
            one.tenants.get(slug, Tally(0, 0)) for one in (self._baseline, self._unlucky_baseline)
        )
        return max(tallies, key=lambda tally: tally.late_share)

    def _late_anyway(self, slug: str, replayed_share: float) -> float:
        """Lateness from before the change that the twin does not explain is not the change's."""
        before = self._seen.before.tenants.get(slug)
        if not before or before.late_share <= replayed_share or not self._replayed_before:
            return replayed_share
        explained = self._replayed_before.tenants.get(slug, before).late_share
        return min(replayed_share + max(0, before.late_share - explained), before.late_share)

    def _moves_the_count(self) -> bool:
        return not set(differences(self._seen.old, self._seen.new)) <= _NOT_SCALING

    def _on_time(self, slug: str) -> str:
        tally, other = self.measured.tenants[slug], self._baseline.tenants.get(slug)
        against = f", against {percent(other.on_time_percent)} {self._otherwise}" if other else ""
        requests = counted(tally.requests, "request")
        return f"{slug} was {percent(tally.on_time_percent)} on time over {requests}{against}"

    @property
    def _otherwise(self) -> str:
        return "before the change" if self._replayed is None else "on a replay with the old value"

    @cached_property
    def _baseline(self) -> Outcome:
        return self._replayed or self._outcome(self._seen.before)

    @cached_property
    def _unlucky_baseline(self) -> Outcome:
        """What the old value might have given by chance, as calibration is never exact."""
        return self._replay_after(self._seen.old, _BAD_LUCK) or self._baseline

    @cached_property
    def _replayed(self) -> Outcome | None:
        return self._replay_after(self._seen.old)

    @cached_property
    def _replayed_before(self) -> Outcome | None:
        seen = self._seen
        return seen.before.replayed(seen.twin, seen.old) if seen.twin else None

    @cached_property
    def _history(self) -> list[Predictor]:
        if (twin := self._seen.twin) is None:
            return []
        parts = (
            part
            for past in self._seen.history
            for part in pressure.stretches(twin, past, _HISTORY_REQUESTS)
        )
        return [Predictor(twin, part) for part in parts if len(part)]

    def _replay_after(self, knobs: Knobs, slowdown: float = 1) -> Outcome | None:
        seen = self._seen
        period = seen.after
        if self._moves_the_count() or not period.ready:
            # The autoscaler runs too, from the count that the pool had at the change.
            replicas = seen.before.ready[-1][1] if seen.before.ready else seen.before.replicas
            period = replace(period, ready=(), replicas=replicas)
        return (
            period.replayed(seen.twin.slower(slowdown), knobs, seen.from_ms) if seen.twin else None
        )

    def _outcome(self, period: Period) -> Outcome:
        promises = self._seen.promises
        tenants = {
            s: tally for s, tally in period.tenants.items() if tally.requests and s in promises
        }
        return Outcome(promises, tenants, period.replicas or 0)
