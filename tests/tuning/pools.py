"""Pools for the tuner's tests, and the rows that a gateway would write for them."""

from django.utils import timezone

from tenants.models import Tenant
from tuning import applying, changes
from tuning.models import Tuner
from workers.models import Pool, PoolStatus
from workers.scheduling.knobs import Knobs


def make_pool(slug="embed", slos=None, tuning=None, **knobs):
    model = {"runtime": "python", "entrypoint": "timed:Batchable"}
    pool = Pool.objects.create(slug=slug, model=model, knobs=Knobs(**knobs).to_json())
    for tenant, slo_ms in (slos or {"acme": 200}).items():
        fields = {"name": tenant, "slo_latency_ms": slo_ms}
        pool.tenants.add(Tenant.objects.get_or_create(slug=tenant, defaults=fields)[0])
    Tuner.objects.create(pool=pool, **tuning or {})
    return pool


def gateway_reports(pool, wanted_replicas=1):
    pool.refresh_from_db()
    now = timezone.now()
    fields = {"reported_at": now, "settled_at": now, "live_revision": pool.revision}
    counts = {"wanted_replicas": wanted_replicas, "ready_replicas": 1, "queue_depth": 0}
    PoolStatus.objects.update_or_create(pool=pool, defaults=fields | counts)


def read_back(change, **status):
    gateway_reports(change.pool, **status)
    applying.advance(change)
    change.refresh_from_db()
    return change


def applied(pool, knob, to, by, **status):
    change = changes.propose(pool, knob, to, by=by)
    changes.approve(change, by=by, waive="A test.")
    return read_back(change, **status)


def knobs_of(pool):
    pool.refresh_from_db()
    return pool.setting
