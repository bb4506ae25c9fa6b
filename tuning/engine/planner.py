"""The cheapest setting that holds every SLO and the safe steps to it, or why there are none."""

from dataclasses import dataclass, replace

from tuning.engine.candidates import fits
from tuning.engine.forecast import Forecast, stretches_of
from tuning.engine.isolation import isolating_step, split_advice
from tuning.engine.situation import Situation
from tuning.engine.steps import Step, steps_toward
from tuning.engine.target import Search, Target, deployed
from tuning.engine.words import counted, listed
from workers.scheduling.knobs import Knobs


@dataclass(frozen=True)
class Plan:
    """Propose only the first step, and plan again after its verdict."""

    reason: str  # One sentence: where the steps lead, or why there are none.
    target: Knobs | None = None  # None when there is no data, or no setting could do.
    replicas: int | None = None  # What the target needs at the busiest.
    steps: tuple[Step, ...] = ()
    too_slow: tuple[str, ...] = ()  # Tenants whose SLO a batch of one already breaks.
    too_bursty: tuple[str, ...] = ()  # Tenants whose bursts no setting within reach can serve.
    notes: tuple[str, ...] = ()  # Sentences on those tenants, and advice that is not a step.


def plan(situation: Situation) -> Plan:
    stretches = stretches_of(situation)
    if not stretches:
        seen = counted(len(situation.arrivals), "request")
        return Plan(
            f"Too little data: {seen} recorded, and planning takes {situation.min_requests:,}."
        )
    search = Search(situation, stretches)
    target = search.best()
    notes = _notes(target, search.reach)
    if len(target.too_slow) == len(search.exam.alone_ms):
        return Plan(notes[0], too_slow=target.too_slow)
    if advice := split_advice(situation, stretches[0], target):
        notes.append(advice)
    forecast = Forecast(situation.twin, stretches, target.excused)
    knobs = deployed(situation, forecast, target)
    found = Plan("", knobs, target.replicas, (), target.too_slow, target.too_bursty, tuple(notes))
    found = _with_steps(situation, search, forecast, target, found)
    # Sharing is tuned first: it needs no person, and often leaves nothing for isolation to gain.
    if not found.steps and (step := isolating_step(situation, stretches, target)):
        reason = "One tenant in a pool of its own does better than any shared setting."
        return replace(
            found,
            reason=reason,
            target=replace(situation.knobs, placement=step.to_value),
            steps=(step,),
        )
    return found


def _with_steps(
    situation: Situation, search: Search, forecast: Forecast, target: Target, found: Plan
) -> Plan:
    now, knobs = situation.knobs, found.target or situation.knobs
    if knobs == now:
        return replace(found, reason=_no_move(situation, forecast, target))
    is_too_large = not fits(situation, now.max_batch, search.exam.busy.arrivals)
    ends_a_risk = is_too_large or search.exam.late_when_alone(now) - search.exam.late_when_alone(
        knobs
    )
    if not ends_a_risk and not _gains_enough(situation, forecast, knobs):
        return replace(found, target=now, reason=_no_move(situation, forecast, target, knobs))
    spare = search.reach if situation.has_fixed_count else min(now.max_replicas, search.reach)
    steps = steps_toward(
        situation, forecast, knobs, min(spare, situation.affordable_replicas or spare)
    )
    if steps is None and situation.is_breached:
        return replace(
            found, reason="Fewer replicas should do, but none is removed while an SLO is missed."
        )
    if steps is None:
        return replace(
            found, reason="A better setting exists, but every way to it breaks an SLO that holds."
        )
    way, size = counted(len(steps), "step"), counted(target.replicas, "replica")
    if target.holds:
        reason = f"In {way} the pool can hold {_whose(target)} on {size} at its busiest."
    else:
        reason = f"{_why_not_hold(situation, target)}, but {way} will bring it closer."
    return replace(found, reason=reason, steps=tuple(steps))


def _gains_enough(situation: Situation, forecast: Forecast, knobs: Knobs) -> bool:
    """A gain smaller than the twin's error may be no gain."""
    now, rest = situation.knobs, 1 - min(situation.twin.error, 0.5)
    is_cheaper = forecast.replicas(knobs) < rest * forecast.replicas(now)
    return is_cheaper or forecast.harm(knobs) < rest * forecast.harm(now)


def _no_move(
    situation: Situation, forecast: Forecast, target: Target, best: Knobs | None = None
) -> str:
    now = situation.knobs
    if not target.holds and forecast.is_breached(now):
        return f"{_why_not_hold(situation, target)}, and no step would bring it much closer."
    if best and (forecast.is_breached(now) or forecast.replicas(best) < forecast.replicas(now)):
        return f"The best setting gains less than the twin's error of {situation.twin.error:.0%}."
    if forecast.is_breached(now):
        return "The steps that would hold the SLOs were lately refused, or cannot be taken here."
    if situation.is_breached and not target.excused:
        return "An SLO is being missed, but not on the twin, so the cause lies elsewhere."
    untried = " that was not lately refused" if situation.refused else ""
    return f"The present setting holds {_whose(target)}, and no other{untried} does so for less."


def _whose(target: Target) -> str:
    return f"the SLOs of all but {listed(target.excused)}" if target.excused else "every SLO"


def _why_not_hold(situation: Situation, target: Target) -> str:
    if target.unaffordable_replicas:
        needed = counted(target.unaffordable_replicas, "replica")
        return f"The SLOs take {needed} and the cost cap allows {situation.affordable_replicas}"
    return "No setting holds every SLO on the devices within reach"


def _notes(target: Target, reach: int) -> list[str]:
    notes = []
    if target.too_slow:
        notes.append(
            f"No setting meets the SLO of {listed(target.too_slow)} on this device: "
            "a batch of one already takes too long."
        )
    if target.too_bursty:
        limit = "the cost cap" if target.unaffordable_replicas else counted(reach, "replica")
        notes.append(
            f"No setting within {limit} can serve the bursts of {listed(target.too_bursty)}, "
            "so they are left out of the sizing."
        )
    return notes
