"""A worker, a host or the gateway is lost."""

import time
from collections.abc import Iterator

from benchmarks.chaos import network
from benchmarks.chaos.client import PER_S
from benchmarks.chaos.report import Claim, Row, after, alerted, counted, none_lost
from benchmarks.chaos.site import POOL, REPLICAS, Site, happens
from tests.fleet import is_alive

_HOST = "No accepted request is lost; capacity returns; no orphan process"
_WINDOW_S = 10


def worker(site: Site) -> Iterator[Row]:
    opening, retried = site.usage(), _retried(site)
    with site.client.load():
        time.sleep(5)
        replicas = site.fleet.kill("a")
        back_s = happens(lambda: site.has_capacity("b"), 60)
        orphans = sum(map(is_alive, replicas))
        happens(lambda: site.alert("host a is lost"), 40)
        site.settle()
    claims = [
        none_lost(site.client),
        _in_flight(_retried(site) - retried),
        counted(site.usage_since(opening), site.client),
        after("all replicas on the other host", back_s),
        Claim(bool(replicas) and not orphans, f"{orphans} of its {len(replicas)} replicas left"),
        alerted(site.alert("host a is lost")),
    ]
    yield Row("`kill -9` of a worker", _HOST, claims)


def cut_off(site: Site) -> Iterator[Row]:
    opening, retried = site.usage(), _retried(site)
    with site.client.load():
        time.sleep(5)
        with network.cut_off("b"):
            back_s = happens(lambda: site.has_capacity("a"), 60)
            happens(lambda: site.alert("host b is lost"), 40)
        tidy_s = happens(lambda: len(site.stopwatch.alive) == REPLICAS, 90)
        site.settle()
    claims = [
        none_lost(site.client),
        _in_flight(_retried(site) - retried),
        counted(site.usage_since(opening), site.client),
        after("all replicas on the other host", back_s),
        after("once it was back, no extra replica", tidy_s),
        alerted(site.alert("host b is lost")),
    ]
    yield Row("A host cut off", _HOST, claims)


def gateway(site: Site) -> Iterator[Row]:
    opening, replicas, client = site.usage(), site.fleet.replicas(POOL), site.client
    with client.load():
        time.sleep(15)
        killed_s = time.monotonic()
        site.fleet.kill("gateway")
        site.launch("gateway")
        time.sleep(20)
    answers_s = [
        c.ended_s - killed_s for c in client.calls if c.is_answered and c.sent_s > killed_s + 0.1
    ]
    time.sleep(12)
    missing = client.answered - (site.usage() - opening)
    windows = site.fleet.get(f"pools/{POOL}/windows/")["results"]
    is_marked = any(window["load"] and window["load"]["partial"] for window in windows)
    kept = len(replicas.keys() & site.fleet.replicas(POOL).keys())
    claims = [
        after("serving", min(answers_s, default=None), within_s=5),
        Claim(kept == REPLICAS, f"{kept} of {REPLICAS} replicas kept their model"),
        Claim(0 <= missing <= PER_S * _WINDOW_S, f"{missing / PER_S:.1f} s of usage lost"),
        Claim(is_marked, "its window is marked partial" if is_marked else "no window is marked"),
        alerted(site.alert("has a gap")),
    ]
    must_hold = (
        "Serving again within 5 s; at most one window of usage is lost, and the gap is shown"
    )
    yield Row("`kill -9` of the gateway", must_hold, claims)


def _retried(site: Site) -> int:
    return site.fleet.output.count("lost a batch")


def _in_flight(batches: int) -> Claim:
    """With none, the fault would have proved nothing."""
    return Claim(batches > 0, f"{batches} of its batches run again")
