"""Start the whole of Batchwright, as a user would: authentication and metering are on."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from benchmarks.serving.clients import Endpoint
from benchmarks.serving.peers import HANDLERS
from tests.stack import ROOT, Stack, wait_for

NO_WAIT = {"batch_timeout_ms": 0, "timeout_floor_ms": 0}

# A process for each of a thousand keys would take longer than the benchmark.
_PRINT_KEYS = """
import json, django
django.setup()
from tenants.access import CONSOLE
from tenants.actions import create_key
from tenants.models import Tenant
print(json.dumps({t.slug: create_key(t, by=CONSOLE)[1] for t in Tenant.objects.all()}))
"""


def python_model(name: str) -> dict[str, Any]:
    return {"runtime": "python", "entrypoint": f"served:{name}"}


def pool(slug: str, tenants: list[str], model: dict[str, Any], **knobs: Any) -> dict[str, Any]:
    """One replica, unless `knobs` says otherwise, and no tuner."""
    return {
        "slug": slug,
        "tenants": tenants,
        "model": model,
        "usd_per_device_hour": 0.5,
        "knobs": {"max_replicas": 1} | knobs,
        "tuning": {"mode": "off"},
    }


class Batchwright(Stack):
    keys: dict[str, str]

    def endpoint(self, tenant: str, pool: str) -> Endpoint:
        url = f"{self.gateway_url}/v1/{tenant}/{pool}/infer"
        return Endpoint(url, {"Authorization": f"Bearer {self.keys[tenant]}"})

    def ready(self, tenant: str, pool: str) -> Endpoint:
        endpoint = self.endpoint(tenant, pool)

        def answers() -> bool:
            with suppress(httpx.HTTPError):
                return endpoint.call("hello") is not None
            return False

        wait_for(answers, 180, f"the pool {pool}")
        return endpoint


@contextmanager
def batchwright(slos_ms: dict[str, float], *pools: dict[str, Any]) -> Iterator[Batchwright]:
    with tempfile.TemporaryDirectory() as folder:
        stack = Batchwright(folder, MODEL_PATH=HANDLERS)
        stack.env["CUDA_VISIBLE_DEVICES"] = ""  # As for the peers.
        tenants = [{"slug": slug, "slo": {"latency_ms": ms}} for slug, ms in slos_ms.items()]
        stack.apply({"tenants": tenants, "pools": list(pools)})
        settings = stack.env | {"DJANGO_SETTINGS_MODULE": "controlplane.settings"}
        printed = subprocess.check_output(
            [sys.executable, "-c", _PRINT_KEYS], env=settings, cwd=ROOT
        )
        stack.keys = json.loads(printed)
        try:
            yield stack.start()
        except Exception:
            print(stack.output, file=sys.stderr)
            raise
        finally:
            stack.stop()
