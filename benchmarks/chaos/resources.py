"""A disk fills up, or clocks disagree."""

import sqlite3
import ssl
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.chaos.machine import full, small_disk, wrong_clock
from benchmarks.chaos.report import Claim, Row, alerted, counted, none_lost
from benchmarks.chaos.site import POOL, REPLICAS, SETTINGS, Observer, Site, happens
from tests.alert_receiver import Receiver
from tests.postgresql import program
from tests.stack import Stack

_MUST_HOLD = "A clear alert; nothing corrupt; nothing billed twice"
_FAULT_S = 60
_APART_S = 30
_ABOUT_A_DISK = ("is full", "No space left", "of its disk is free")


def disk(site: Site) -> Iterator[Row]:
    opening, books = site.usage(), _Books(site, site)
    with site.client.load():
        with full(site.disk):
            time.sleep(_FAULT_S)
            alert = site.alert(*_ABOUT_A_DISK)
        if site.postgresql.processes[0].poll() is not None:  # It stops when its log has no room.
            site.postgresql.kill()
            site.postgresql.start()
        time.sleep(10)
    claims = [
        alerted(alert),
        none_lost(site.client),
        counted(site.usage_since(opening), site.client),
    ]
    yield Row("PostgreSQL's disk full for 60 s", _MUST_HOLD, [*claims, books.claim(), _sound(site)])


def sqlite_disk(site: Site) -> Iterator[Row]:
    """On one machine, where the database, the broker and the secrets all lie on that disk."""
    site.fleet.stop()
    folder = site.fleet.folder / "alone"
    stack = Stack(folder, **SETTINGS)
    with Receiver() as receiver:
        small_disk(stack.home)
        alone = Observer(stack, receiver, ssl.create_default_context())
        try:
            stack.start().wait_ready(POOL, REPLICAS)
            books = _Books(alone, site)
            with alone.client.load():
                with full(stack.home):
                    time.sleep(_FAULT_S)
                    alert = alone.alert(*_ABOUT_A_DISK)
                time.sleep(10)
            usage = counted(alone.usage_since(0), alone.client)
            claims = [alerted(alert), none_lost(alone.client), usage, books.claim()]
        finally:
            stack.stop()
    with closing(sqlite3.connect(stack.home / "batchwright.sqlite3")) as database:
        (verdict,) = database.execute("PRAGMA integrity_check").fetchone()
    sound = Claim(verdict == "ok", f"`integrity_check` {verdict}")
    yield Row("SQLite's disk full for 60 s", _MUST_HOLD, [*claims, sound])


def clocks(site: Site) -> Iterator[Row]:
    opening, books, wrong = site.usage(), _Books(site, site), {"a": _APART_S, "gateway": -_APART_S}
    site.fleet.end(*wrong)
    for name, ahead_s in wrong.items():
        site.launch(name, env=wrong_clock(ahead_s))
    site.settle()
    with site.client.load():
        time.sleep(_FAULT_S)
    alerts = [alerted(site.alert(f"clock of the {whose}")) for whose in ("host a", "gateway")]
    site.fleet.end(*wrong)
    site.settle()
    time.sleep(_APART_S)  # Until what the clock that was ahead wrote lies in the past.
    usage = counted(site.usage_since(opening), site.client)
    claims = [*alerts, none_lost(site.client), usage, books.claim(), _sound(site)]
    yield Row("A worker's clock 30 s ahead, the gateway's 30 s behind", _MUST_HOLD, claims)


class _Books:
    """The bill from now on, beside the time for which replicas' processes live."""

    def __init__(self, billed: Observer, site: Site) -> None:
        self._billed, self._stopwatch = billed, site.stopwatch
        self._billed_s, self._lived_s = billed.billed_s(), site.stopwatch.replica_s

    def claim(self) -> Claim:
        happens(self._billed.billed_s, 30)
        billed_s = self._billed.billed_s() - self._billed_s
        lived_s = self._stopwatch.replica_s - self._lived_s
        # Each reading trails each replica by up to a heartbeat.
        is_true = abs(billed_s - lived_s) <= 1.5 * REPLICAS
        return Claim(is_true, f"billed {billed_s:.0f} s for replicas that lived {lived_s:.0f} s")


def _sound(site: Site) -> Claim:
    check = [program("pg_amcheck"), "--install-missing", "--heapallindexed", site.postgresql.url]
    is_sound = subprocess.call(check) == 0
    return Claim(is_sound, f"`pg_amcheck` {'ok' if is_sound else 'failed'}")
