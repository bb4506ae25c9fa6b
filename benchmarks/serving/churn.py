"""Count the requests lost while a pool is scaled, retuned, rolled out and killed."""

import json
import os
import signal
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks.serving.clients import Endpoint
from benchmarks.serving.open_loop import Outcome, open_loop, poisson
from benchmarks.serving.ours import Batchwright, batchwright, pool, python_model
from benchmarks.serving.report import Row
from tests.stack import wait_for

ROUNDS = 20
PER_S = 200
MODEL = python_model("Versioned")
_IS_LIVE = "select live_revision = revision from workers_pool, workers_poolstatus"


def churn() -> Iterator[Row]:
    with batchwright({"a": 10_000}, pool("churn", ["a"], MODEL)) as stack:
        outcomes = _under_load(stack, stack.ready("a", "churn"))
    lost = sum(
        one.status != 200 or json.loads(one.body)["output"] != one.call.value for one in outcomes
    )
    slowest_ms = max(one.latency_ms for one in outcomes)
    yield Row(
        f"Requests lost over {ROUNDS} rounds of scaling, knob changes, rollouts and `kill -9`",
        "0",
        f"{lost} of {len(outcomes):,}; the slowest took {slowest_ms:,.0f} ms",
        lost == 0,
    )


def _under_load(stack: Batchwright, endpoint: Endpoint) -> list[Outcome]:
    calls = poisson(endpoint, range(PER_S * 900), PER_S)
    with ThreadPoolExecutor() as threads:
        rounds = threads.submit(_rounds, stack)
        outcomes = open_loop(calls, until=lambda outcomes: rounds.done())
        assert rounds.done(), "The load ended before the rounds did."
        rounds.result()
    return outcomes


def _rounds(stack: Batchwright) -> None:
    """Every round does all four at once, which is harsher than the tuner's one knob at a time."""
    for number in range(1, ROUNDS + 1):
        count, max_batch = (3, 8) if number % 2 else (1, 16)
        old = [replica["pid"] for replica in _ready(stack)]
        knobs = {"min_replicas": count, "max_replicas": count, "max_batch": max_batch}
        with closing(sqlite3.connect(stack.home / "batchwright.sqlite3", timeout=30)) as database:
            with database:
                database.execute(
                    "update workers_pool set knobs = ?, model = ?, revision = revision + 1",
                    [json.dumps(knobs), json.dumps(MODEL | {"version": number})],
                )
            os.kill(old[0], signal.SIGKILL)
            wait_for(lambda: database.execute(_IS_LIVE).fetchone()[0], 60, "the new knobs")
        _wait_until_replaced(stack, old, count)


def _wait_until_replaced(stack: Batchwright, old: list[int], count: int) -> None:
    def is_replaced() -> bool:
        ready = {replica["pid"] for replica in _ready(stack)}
        return len(ready) == count and ready.isdisjoint(old)

    wait_for(is_replaced, 60, f"{count} new replicas")


def _ready(stack: Batchwright) -> list[dict[str, Any]]:
    replicas = stack.get("pools/churn/replicas/")["results"]
    return [replica for replica in replicas if replica["state"] == "ready"]
