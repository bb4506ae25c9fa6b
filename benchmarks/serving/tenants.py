"""A thousand tenants against ten: the request rate, and the gateway's memory."""

import asyncio
from collections.abc import Iterator
from statistics import median

import aiohttp
import psutil

from benchmarks.serving.clients import Endpoint, wrk
from benchmarks.serving.ours import NO_WAIT, Batchwright, batchwright, pool, python_model
from benchmarks.serving.overhead import CONNECTIONS
from benchmarks.serving.report import Row, tell

SLUGS = [f"t{n}" for n in range(1000)]
QUEUE_CAP = 2
BODY = "word " * 3200
FLOODS = 10


def tenants() -> Iterator[Row]:
    knobs = {"max_batch": 32, **NO_WAIT}
    many = [
        pool("nothing", SLUGS, python_model("Nothing"), **knobs),
        pool("stuck", SLUGS, python_model("Stuck"), queue_cap=QUEUE_CAP, hang_timeout_s=3600),
    ]
    few = pool("nothing", SLUGS[:10], python_model("Nothing"), **knobs)
    with (
        batchwright(dict.fromkeys(SLUGS[:10], 600_000), few) as small,
        batchwright(dict.fromkeys(SLUGS, 600_000), *many) as large,
    ):
        yield _rates(small, large)
        yield asyncio.run(_memory(large))


def _rates(small: Batchwright, large: Batchwright) -> Row:
    rates: tuple[list[float], list[float]] = [], []
    for _ in range(3):
        for stack, seen in zip((small, large), rates, strict=True):
            stack.ready("t0", "nothing")
            endpoints = [stack.endpoint(slug, "nothing") for slug in stack.keys]
            # Long enough to include the writing of every tenant's window.
            seen.append(wrk(endpoints, "x", CONNECTIONS, 4).per_s)
    tell(f"10 and 1,000 tenants: {[[round(rate) for rate in seen] for seen in rates]}")
    few, many = map(median, rates)
    result = f"{many / few:.2f}x: {many:,.0f}/s and {few:,.0f}/s"
    return Row("Requests/s, 1,000 tenants against 10", "at least 0.8x", result, many >= 0.8 * few)


async def _memory(stack: Batchwright) -> Row:
    """Fill every queue before a model that never answers, then offer many times as much."""
    children = psutil.Process(stack.process.pid).children()
    (gateway,) = (child for child in children if "gateway" in child.cmdline())
    endpoints = [stack.endpoint(slug, "stuck") for slug in SLUGS] * QUEUE_CAP
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        idle_mib, waiting = gateway.memory_info().rss / 2**20, set()
        await _offer(session, endpoints * 2, waiting)
        full_mib = gateway.memory_info().rss / 2**20
        await _offer(session, endpoints * FLOODS, waiting)
        flooded_mib, held = gateway.memory_info().rss / 2**20, len(waiting)
        for call in list(waiting):
            call.cancel()
    offered_mib = len(endpoints) * FLOODS * len(BODY) / 2**20
    return Row(
        "Gateway memory with 1,000 full queues",
        "bounded by the queue caps: it holds no more, and grows by under 10%",
        f"{idle_mib:.0f} MiB idle, {full_mib:.0f} MiB full, {flooded_mib:.0f} MiB after "
        f"{offered_mib:.0f} MiB more was offered; {held:,} requests held",
        flooded_mib < 1.1 * full_mib and len(endpoints) <= held <= len(endpoints) + 16,
    )


async def _offer(
    session: aiohttp.ClientSession, endpoints: list[Endpoint], waiting: set[asyncio.Task[None]]
) -> None:
    async def send(endpoint: Endpoint) -> None:
        async with session.post(
            endpoint.url, json={"input": BODY}, headers=endpoint.headers
        ) as reply:
            await reply.read()

    for start in range(0, len(endpoints), 200):
        calls = [asyncio.create_task(send(endpoint)) for endpoint in endpoints[start : start + 200]]
        for call in calls:
            waiting.add(call)
            call.add_done_callback(waiting.discard)
        await asyncio.wait(calls, timeout=0.25)
    await asyncio.sleep(1)
