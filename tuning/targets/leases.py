"""Work on a target in the background, one worker at a time.

A target may take minutes to answer. Its work has a thread of its own, so it holds up neither the
control queue nor another pool, and a lease that the thread renews for as long as its process lives.
"""

import logging
import threading
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta

from django.db import DatabaseError, connection
from django.utils import timezone

from tuning.models import Lease

TERM_S = 15.0

_log = logging.getLogger(__name__)
_held: ContextVar[tuple[str, str]] = ContextVar("lease")


class LeaseLost(Exception):
    """This worker stalled for so long that another has taken over."""


def run_alone(name: str, work: Callable[[], None], pause_s: float) -> None:
    """Start `work` unless the lease is taken. It is free again `pause_s` after the work ends."""
    now, holder = timezone.now(), uuid.uuid4().hex
    lease, _ = Lease.objects.get_or_create(name=name, defaults={"until": now})
    if lease.until > now:
        return
    free = Lease.objects.filter(name=name, until__lte=now)
    if free.update(holder=holder, until=now + timedelta(seconds=TERM_S)):
        _start(_hold, name, holder, work, pause_s)


def confirm() -> None:
    """Call from the work just before it sends anything. Raises LeaseLost."""
    if not _extend(*_held.get(), TERM_S):
        raise LeaseLost


def _hold(name: str, holder: str, work: Callable[[], None], pause_s: float) -> None:
    done = threading.Event()
    renewer = _start(_renew, name, holder, done)
    _held.set((name, holder))
    try:
        work()
    except LeaseLost:
        _log.warning("Another worker has taken over %s.", name)
    finally:
        done.set()
        renewer.join()
        _extend(name, holder, pause_s)


def _renew(name: str, holder: str, done: threading.Event) -> None:
    while not done.wait(TERM_S / 4):
        try:
            _extend(name, holder, TERM_S)
        except DatabaseError:
            connection.close()  # The next turn connects again.


def _extend(name: str, holder: str, seconds: float) -> bool:
    ours = Lease.objects.filter(name=name, holder=holder)
    return bool(ours.update(until=timezone.now() + timedelta(seconds=seconds)))


def _start(function: Callable[..., None], name: str, *arguments: object) -> threading.Thread:
    def run() -> None:
        try:
            function(name, *arguments)
        except Exception:
            _log.exception("The work on %s will be tried again.", name)
        finally:
            connection.close()

    # A daemon: stopping is no worse than a kill, from which the next worker recovers.
    thread = threading.Thread(target=run, name=f"lease {name}", daemon=True)
    thread.start()
    return thread
