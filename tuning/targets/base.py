"""What the tuner needs from the system that serves a pool."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tuning.models import Change
from workers.models import Pool


class TargetError(Exception):
    """The target refused or could not be reached. The message says what value the knob has now."""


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

    @abstractmethod
    def write(self, change: Change, value: Any) -> None:
        """Set the change's knob. Safe to repeat. Raises TargetError."""

    @abstractmethod
    def live(self, change: Change, value: Any) -> Live | None:
        """None until `value` has taken effect. Raises TargetError if it never will."""
