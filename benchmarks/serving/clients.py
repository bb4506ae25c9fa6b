"""Load: wrk for peak rates, and an open-loop client for latency."""

import asyncio
import json
import math
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import httpx
import numpy as np

WORDS = ("the", "old", "house", "by", "river", "was", "full", "of", "light", "and", "rain", "fell")


@dataclass(frozen=True)
class Endpoint:
    url: str
    headers: dict[str, str] = field(default_factory=dict)
    wrap: Callable[[Any], Any] = lambda value: {"input": value}
    unwrap: Callable[[Any], Any] = lambda body: body["output"]

    def request(self, value: Any) -> tuple[dict[str, str], str]:
        return self.headers | {"Content-Type": "application/json"}, json.dumps(self.wrap(value))

    def call(self, value: Any) -> Any:
        headers, body = self.request(value)
        reply = httpx.post(self.url, content=body, headers=headers, timeout=60, trust_env=False)
        return self.unwrap(reply.raise_for_status().json())


class Peak(NamedTuple):
    per_s: float
    p50_ms: float


_WRK_SCRIPT = """
local calls, turn = {}, 0
function init() %s end
function request() turn = turn %% #calls + 1; return calls[turn] end
function done(summary, latency)
  print(summary.requests, summary.errors.status, summary.duration, latency:percentile(50))
end
"""


def wrk(endpoints: Sequence[Endpoint], value: Any, connections: int, seconds: int) -> Peak:
    """Closed loop, taking the endpoints in turn. Only 2xx answers count."""
    calls = []
    for endpoint in endpoints:
        headers, body = endpoint.request(value)
        table = ", ".join(f'["{name}"]="{text}"' for name, text in headers.items())
        path = urlsplit(endpoint.url).path
        calls.append(f'calls[#calls + 1] = wrk.format("POST", "{path}", {{{table}}}, [=[{body}]=])')
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_WRK_SCRIPT % "\n".join(calls))
        script.flush()
        flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", script.name]
        printed = subprocess.check_output(["wrk", *flags, endpoints[0].url], text=True)
    requests, errors, duration_us, p50_us = map(float, printed.splitlines()[-1].split())
    return Peak((requests - errors) / duration_us * 1e6, p50_us / 1000)


class Call(NamedTuple):
    at_s: float
    endpoint: Endpoint
    value: Any


class Outcome(NamedTuple):
    call: Call
    status: int  # 0 when there was no answer.
    latency_ms: float
    body: bytes

    def is_on_time(self, slo_ms: float) -> bool:
        return self.status == 200 and self.latency_ms <= slo_ms


def text(tokens: int) -> str:
    return " ".join(WORDS[n % len(WORDS)] for n in range(tokens - 2))


def mixed_texts(count: int) -> list[str]:
    """8 to 128 tokens, log-uniform. Evenly spaced and shuffled, so a short run has the true mean."""
    texts = [text(round(8 * 16 ** ((n + 0.5) / count))) for n in range(count)]
    random.Random(0).shuffle(texts)
    return texts


def poisson(endpoint: Endpoint, values: Sequence[Any], per_s: float, seed: int = 1) -> list[Call]:
    """The same seed gives the same pattern at any rate."""
    chance = random.Random(seed)
    times_s = sorted(chance.uniform(0, len(values) / per_s) for _ in values)
    return [Call(at_s, endpoint, value) for at_s, value in zip(times_s, values, strict=True)]


async def open_loop(
    calls: Sequence[Call], until: Callable[[list[Outcome]], bool] = lambda outcomes: False
) -> list[Outcome]:
    """Send each call at its time, whatever has been answered, and time it from then."""
    outcomes: list[Outcome] = []

    async def send(call: Call) -> None:
        headers, body = call.endpoint.request(call.value)
        try:
            async with session.post(call.endpoint.url, data=body, headers=headers) as reply:
                status, answer = reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            status, answer = 0, b""
        outcomes.append(Outcome(call, status, (time.monotonic() - start - call.at_s) * 1e3, answer))

    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(60)
        ) as session,
        asyncio.TaskGroup() as sending,
    ):
        start = time.monotonic()
        for call in sorted(calls, key=lambda call: call.at_s):
            await asyncio.sleep(start + call.at_s - time.monotonic())
            if until(outcomes):
                break
            sending.create_task(send(call))
    return outcomes


def p99_ms(outcomes: Sequence[Outcome]) -> float:
    """A request that was not answered counts as endlessly late."""
    latencies = [one.latency_ms if one.status == 200 else math.inf for one in outcomes]
    return float(np.percentile(latencies, 99, method="inverted_cdf"))
