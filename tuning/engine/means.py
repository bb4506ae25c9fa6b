"""The twin's check, and verdicts, for a server that reports only mean latency.

A mean cannot show that an SLO holds. It can show that the twin is right, and that a change made
things better or worse, and each reason says that this is what was compared.
"""

from functools import cached_property
from math import inf

from tuning.engine import pressure
from tuning.engine.outcome import Outcome, Tally
from tuning.engine.predictions import Predictor
from tuning.engine.replay import Replay
from tuning.engine.selfcheck import TRUSTED_ERROR, SelfCheck
from tuning.engine.sizing import Deployment
from tuning.engine.twin import CAUTION, Twin
from tuning.engine.verdicts import (
    FEWEST_LATE,
    FIRST_CHECK_REQUESTS,
    GROSS_LATE,
    GROSS_SHARE,
    WORSE,
    Decision,
    Observation,
    Period,
    Verdict,
)
from tuning.engine.words import counted, listed, percent
from workers.scheduling.knobs import Knobs

_FEWEST_REQUESTS = 100
# A server's own overhead, which the twin does not model.
_SLACK_MS = 3
_BETTER = 0.9
_DEARER = 1.1
_HISTORY_REQUESTS = 30_000
_ON_MEANS = "This was judged on mean latency: the metrics give no percentile."


def check_on_means(twin: Twin, knobs: Knobs, live: Period, from_ms: float = -inf) -> SelfCheck:
    """Replay a time in which the knobs stood still, and compare the mean latencies."""
    measured = {s: t for s, t in live.tenants.items() if s in twin.promises and t.mean_ms}
    enough = sum(tally.requests for tally in measured.values()) >= _FEWEST_REQUESTS
    replayed = _replayed(twin, knobs, live, live.replicas, from_ms) if enough else None
    measured_ms = _mean_ms(Outcome(twin.promises, measured, 0))
    if not replayed or not measured_ms or not (twin_ms := _mean_ms(replayed)):
        unchecked = f"The twin is unchecked: {_FEWEST_REQUESTS} requests have yet to be timed."
        return SelfCheck(None, False, unchecked)
    error = abs(twin_ms - measured_ms) / measured_ms
    off = f"The twin's mean latency is {error:.0%} off the live pool's"
    unmeasured = "Its percentiles cannot be checked."
    if abs(twin_ms - measured_ms) <= TRUSTED_ERROR * measured_ms + _SLACK_MS:
        return SelfCheck(error, True, f"{off}. {unmeasured}", replayed)
    # Near saturation a small error in batch time is a large one in latency.
    nearer = twin.slower(CAUTION if twin_ms < measured_ms else 1 / CAUTION)
    nearer_ms = _mean_ms(_replayed(nearer, knobs, live, live.replicas, from_ms)) or twin_ms
    if min(twin_ms, nearer_ms) <= measured_ms <= max(twin_ms, nearer_ms):
        reason = f"{off}, which a tenth more or less batch time explains. {unmeasured}"
        return SelfCheck(error, True, reason, replayed)
    return SelfCheck(error, False, f"{off}, too far to act on.", replayed)


def judge_on_means(observation: Observation) -> Verdict:
    case = _Case(observation)
    if reason := case.harm_done():
        return case.verdict(Decision.ROLL_BACK, reason)
    undecided = Decision.INCONCLUSIVE if observation.is_out_of_time else Decision.WAIT
    if case.requests < max(observation.min_requests, 1):
        wanted = f"{max(observation.min_requests, 1):,} requests that a verdict takes"
        return Verdict(undecided, f"The pool has seen {case.requests:,} of the {wanted}.")
    if not observation.is_observed:
        return Verdict(Decision.WAIT, "No harm so far; the observation has yet to end.")
    if not _mean_ms(case.measured):
        return Verdict(undecided, "The metrics give no latency, so only failures were watched.")
    if reason := case.cost_wasted():
        return case.verdict(Decision.ROLL_BACK, reason)
    if reason := case.doubt():
        return case.verdict(undecided, reason)
    return case.verdict(Decision.KEEP, case.gain())


def guard_on_means(observation: Observation) -> Verdict | None:
    """The check that stays armed after a verdict."""
    case = _Case(observation)
    reason = case.harm_done()
    return case.verdict(Decision.ROLL_BACK, reason) if reason else None


class _Case:
    def __init__(self, seen: Observation) -> None:
        self._seen = seen
        self.measured, self._before = self._outcome(seen.after), self._outcome(seen.before)
        self.requests = sum(tally.requests for tally in self.measured.tenants.values())
        self._is_enough = self.requests >= min(FIRST_CHECK_REQUESTS, seen.min_requests)

    def verdict(self, decision: Decision, reason: str) -> Verdict:
        return Verdict(decision, f"{reason} {_ON_MEANS}", self._with_old)

    def harm_done(self) -> str | None:
        for slug, tally in self.measured.tenants.items():
            if self._fails_more(slug, tally):
                failed = percent(100 * tally.unanswered / tally.requests)
                return f"{failed} of {slug}'s {tally.requests:,} requests failed, more than before."
            is_gross = tally.requests >= GROSS_LATE and self._is_over(slug)
            if (self._is_enough or is_gross) and self._is_worse(slug) and self._is_at_stake(slug):
                return f"{self._compared(slug)}, which puts its SLO at risk."
        return None

    def cost_wasted(self) -> str | None:
        now, then = self.measured.replicas, (self._with_old or self._before).replicas
        if (
            not then
            or now <= _DEARER * then
            or self._seen.new.min_replicas <= self._seen.old.min_replicas
        ):
            return None
        if any(map(self._is_better, self.measured.tenants)) or any(
            past.cautious(self._seen.old).breached - past.cautious(self._seen.new).breached
            for past in self._history
        ):
            return None
        return f"The pool ran {counted(now, 'replica')} against {then:.3g}, and was no quicker."

    def doubt(self) -> str | None:
        for slug in self.measured.tenants:
            if not self._is_better(slug) and self._is_at_stake(slug):
                return f"{self._compared(slug)}: its SLO is at risk, and it gained nothing."
        for past in self._history:
            if (
                broken := past.expected(self._seen.new).breached
                - past.expected(self._seen.old).breached
            ):
                slos = listed(sorted(broken))
                return f"No harm was seen, but on earlier traffic it would break the SLO of {slos}."
        return None

    def gain(self) -> str:
        tenants = self.measured.tenants
        shown = max(tenants, key=lambda slug: (self._is_better(slug), tenants[slug].requests))
        return f"{self._compared(shown)}."

    def _fails_more(self, slug: str, tally: Tally) -> bool:
        share, before = tally.unanswered / tally.requests, self._before.tenants.get(slug)
        usual = before.unanswered / before.requests if before else 0
        is_gross = tally.unanswered >= GROSS_LATE and share >= GROSS_SHARE
        is_clear = is_gross or (tally.unanswered >= FEWEST_LATE and self._is_enough)
        return is_clear and share > max(self._seen.promises[slug].budget, WORSE * usual)

    def _is_over(self, slug: str) -> bool:
        return (self.measured.tenants[slug].mean_ms or 0) > self._seen.promises[slug].slo_ms

    def _is_worse(self, slug: str) -> bool:
        now_ms, other_ms = self.measured.tenants[slug].mean_ms, self._otherwise_ms(slug)
        return bool(now_ms and other_ms and now_ms > WORSE * other_ms + _SLACK_MS)

    def _is_better(self, slug: str) -> bool:
        now_ms, other_ms = self.measured.tenants[slug].mean_ms, self._otherwise_ms(slug)
        return bool(now_ms and other_ms and now_ms < _BETTER * other_ms)

    def _is_at_stake(self, slug: str) -> bool:
        """Whether the twin's tail, stretched to the measured mean, passes the SLO."""
        mean_ms, slo_ms = self.measured.tenants[slug].mean_ms or 0, self._seen.promises[slug].slo_ms
        twin = self._with_new.tenants.get(slug) if self._with_new else None
        tail = twin.p99_ms / twin.mean_ms if twin and twin.p99_ms and twin.mean_ms else 2
        return mean_ms * max(tail, 1) > slo_ms

    def _otherwise_ms(self, slug: str) -> float | None:
        """The mean that the old value would give, with what the twin missed before the change."""
        before_ms = _mean_ms(self._before, slug)
        if not (replayed_ms := _mean_ms(self._with_old, slug)):
            return before_ms
        explained_ms = _mean_ms(self._replayed_before, slug)
        return replayed_ms + (max(0, before_ms - explained_ms) if before_ms and explained_ms else 0)

    def _compared(self, slug: str) -> str:
        tally, other_ms = self.measured.tenants[slug], self._otherwise_ms(slug)
        where = "on a replay with the old value" if self._with_old else "before the change"
        against = f", against {other_ms:,.1f} ms {where}" if other_ms else ""
        over = counted(tally.requests, "request")
        return f"{slug}'s mean latency was {tally.mean_ms or 0:,.1f} ms over {over}{against}"

    @cached_property
    def _with_old(self) -> Outcome | None:
        return _replayed(self._seen.twin, self._seen.old, self._seen.after, self._before.replicas)

    @cached_property
    def _with_new(self) -> Outcome | None:
        return _replayed(self._seen.twin, self._seen.new, self._seen.after, self.measured.replicas)

    @cached_property
    def _replayed_before(self) -> Outcome | None:
        return _replayed(self._seen.twin, self._seen.old, self._seen.before, self._before.replicas)

    @cached_property
    def _history(self) -> list[Predictor]:
        if (twin := self._seen.twin) is None or self._seen.new == self._seen.old:
            return []
        stretches = [
            pressure.stretches(twin, past, _HISTORY_REQUESTS) for past in self._seen.history
        ]
        return [Predictor(twin, part) for parts in stretches for part in parts if len(part)]

    def _outcome(self, period: Period) -> Outcome:
        promised = {
            s: t for s, t in period.tenants.items() if s in self._seen.promises and t.requests
        }
        return Outcome(self._seen.promises, promised, period.replicas or 0)


def _replayed(
    twin: Twin | None, knobs: Knobs, period: Period, replicas: float | None, from_ms: float = -inf
) -> Outcome | None:
    if twin is None or not period.arrivals:
        return None
    replay = Replay(twin, period.arrivals)
    return Deployment(replay, knobs, round(replicas or 0) or None).run(replay, from_ms)


def _mean_ms(outcome: Outcome | None, only: str | None = None) -> float | None:
    """Over the answered requests of one tenant, or of all."""
    tallies = [t for s, t in outcome.tenants.items() if only in (None, s)] if outcome else []
    timed = [(t.requests - t.unanswered, t.mean_ms) for t in tallies if t.mean_ms]
    count = sum(answered for answered, _ in timed)
    return sum(answered * mean_ms for answered, mean_ms in timed) / count if count else None
