"""What the tuner needs from the system that serves a pool."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from tuning.models import Change
from workers.models import Pool
from workers.scheduling.knobs import KNOB_NAMES, Knobs


class TargetError(Exception):
    """The target refused or could not be reached. The message says what value the knob has now."""


class Unanswered(TargetError):
    """No answer came, so the target may have acted, or may yet."""


class Stale(TargetError):
    """The change no longer fits: someone else moved its knob, or nobody applied it in time."""


@dataclass(frozen=True)
class Live:
    """A written value is serving, and the backlog from before it left at `since`."""

    since: datetime
    # Why serving is the same as before, when it is: a floor or cap that does not bind.
    no_effect: str = ""


class Target(ABC):
    """`Pool.knobs` holds the values last known to be live, so only `write` and `live` do I/O."""

    # True when `write` touches only the database, and so can share the approval's transaction.
    writes_in_database = False

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    @abstractmethod
    def values(self) -> dict[str, Any]:
        """Every knob that exists, with its value."""

    @abstractmethod
    def checked(self, knob: str, value: Any, others: dict[str, Any]) -> Any:
        """`value` as it is stored, if it is allowed beside `others`. Raises Invalid."""

    def cautions(self, knob: str, value: Any) -> list[str]:
        """What writing it will cost, for the approver to read."""
        return []

    def tunable(self) -> tuple[str, ...]:
        """The knobs that the tuner may propose to move."""
        return KNOB_NAMES

    def as_twin(self, changed: dict[str, Any] | None = None) -> Knobs:
        """How the twin should model the pool, as it is or with some knobs `changed`."""
        return replace(self.pool.setting, **(changed or {}))

    def from_twin(self, knob: str, value: Any) -> tuple[str, Any]:
        """The knob and value that carry out a planner's step, whose `replicas` is a total."""
        return ("min_replicas" if knob == "replicas" else knob), value

    @abstractmethod
    def write(self, change: Change, value: Any) -> None:
        """Set the change's knob. Safe to repeat. Raises TargetError."""

    @abstractmethod
    def live(self, change: Change, value: Any) -> Live | None:
        """None until `value` has taken effect. Raises TargetError if it never will."""
