"""Declare a Celery task that beat sends at a fixed interval."""

from collections.abc import Callable
from typing import Any, Literal

from celery import shared_task

# `control` is for work of under a second, so that a rollback never waits. The rest is `work`.
Queue = Literal["control", "work"]

SCHEDULE: dict[str, dict[str, Any]] = {}


def periodic(every_s: float, queue: Queue = "control") -> Callable[[Callable[[], None]], Any]:
    """The task must be safe to run twice, and to miss: a message that waits too long is dropped."""

    def declare(function: Callable[[], None]) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        options = {"expires": max(2 * every_s, 10)}
        SCHEDULE[name] = {"task": name, "schedule": every_s, "options": options | {"queue": queue}}
        return shared_task(name=name)(function)

    return declare
