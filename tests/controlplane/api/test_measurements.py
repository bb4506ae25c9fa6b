"""Costs, windows, profiles, replicas and the tuner, over one measured hour."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tenants.arithmetic.sketch import Sketch
from tenants.models import Tenant
from tests.callers import Caller, answer, error
from tuning.models import Tuner
from workers.models import Hold, Host, Pool, PoolWindow, Price, Replica, TenantWindow

NOON = datetime(2026, 3, 10, 12, tzinfo=UTC)
MARCH = {"from": "2026-03-01", "to": "2026-04-01"}


@pytest.fixture
def measured(api):
    """One device for 100 s at $36 an hour, a cent a second: acme used 3 s and globex 1 s."""
    pool = Pool.objects.get()
    Price.objects.create(pool=pool, usd_per_device_hour=36, starts_at=NOON - timedelta(days=1))
    end = NOON + timedelta(seconds=100)
    Hold.objects.create(pool=pool, device="h/0", device_type="cpu", start=NOON, end=end)
    when = {"pool": pool, "start": NOON, "source": "a"}
    PoolWindow.objects.create(**when, batches=10, busy_us=4_000_000, ready_us=10_000_000)
    for slug, count in (("acme", 30), ("globex", 10)):
        latencies = Sketch()
        for _ in range(count):
            latencies.add(40)
        TenantWindow.objects.create(
            **when,
            tenant=Tenant.objects.get(slug=slug),
            answered=count,
            on_time=count,
            refused=5,
            device_us=count * 100_000,
            latency_ms=latencies.to_json(),
        )
    return api


def figures(bill):
    tenants = {row["tenant"]: (row["requests"], Decimal(row["usd"])) for row in bill["tenants"]}
    return Decimal(bill["total_usd"]), Decimal(bill["idle_usd"]), tenants


def test_tenants_and_idle_sum_to_the_bill_and_stay_after_archiving(measured):
    expected = (
        1,
        Decimal("0.96"),
        {"acme": (30, Decimal("0.03")), "globex": (10, Decimal("0.01"))},
    )
    assert figures(answer(measured.get("costs/", **MARCH))) == expected
    answer(measured.delete("tenants/globex/"), 204)
    answer(measured.delete("pools/embed/"), 204)
    assert figures(answer(measured.get("costs/", **MARCH, pool="embed"))) == expected


def test_idle_can_be_spread_by_compute(measured):
    _, idle, tenants = figures(answer(measured.get("costs/", **MARCH, idle="by_compute")))
    assert (idle, tenants["acme"]) == (0, (30, Decimal("0.75")))


@pytest.mark.parametrize(
    ("query", "total"),
    [
        ("from=2026-03-10&to=2026-03-11", 1),
        ("from=2026-03-09&to=2026-03-10", 0),
        ("from=2026-03-10&to=2026-03-10T12:00:00Z", 0),
        ("from=2026-03-10T13:00:00+01:00&to=2026-03-11", 1),
        ("to=2026-04-01", 1),
        ("from=2026-03-01", 1),
    ],
)
def test_from_is_inclusive_and_to_is_not(measured, query, total):
    bill = answer(measured.client.get(f"/api/v1/costs/?{query}"))
    assert Decimal(bill["total_usd"]) == total and "E" not in bill["total_usd"]


@pytest.mark.parametrize(
    "query", [{"from": "March"}, {"to": "0001-01-01"}, {"from": "2026-04-01", "to": "2026-03-01"}]
)
def test_a_bad_range_is_refused(api, query):
    error(api.get("costs/", **query), 400)


def test_the_tenant_role_sees_its_own_cost_as_the_total(measured):
    acme = Caller("tenant", "acme")
    bill = answer(acme.get("costs/", **MARCH))
    assert figures(bill) == (Decimal("0.03"), 0, {"acme": (30, Decimal("0.03"))})
    assert bill["pools"] == []
    error(acme.get("costs/", **MARCH, idle="by_compute"), 403)


def test_windows_show_a_gap_as_null(measured):
    period = {"from": NOON.isoformat(), "to": "2026-03-10T12:00:20Z", "step_s": 10}
    pool = answer(measured.get("pools/embed/windows/", **period))
    assert (pool["traffic"]["answered"], pool["load"]["utilization"]) == (40, 0.4)
    assert pool["results"][1] == {"start": "2026-03-10T12:00:10Z", "traffic": None, "load": None}
    acme = measured.results("tenants/acme/windows/", **period)[0]["traffic"]
    assert acme["answered"] == 30 and acme["p99_ms"] == pytest.approx(40, rel=0.02)


def test_an_imported_profile_comes_back_as_json_and_csv(api):
    assert "no profile yet" in error(api.get("pools/embed/profile/"), 404)["message"]
    csv = {"body": "Batch_Size;Latency_ms\r\n1;5\r\n8;12,5\r\n", "content_type": "text/csv"}
    assert error(api.put("pools/embed/profile/csv/", **csv), 400)["field"] == "device_type"
    assert "1 to 8" in answer(api.put("pools/embed/profile/csv/?device_type=L4", **csv))["reading"]
    points = answer(api.get("pools/embed/profile/"))["points"]
    assert [(p["batch_size"], p["latency_ms"]) for p in points] == [(1, 5), (8, 12.5)]
    assert api.get("pools/embed/profile/csv/").text.splitlines()[2] == "8,12.5,1,"
    assert '"L4"' in error(api.get("pools/embed/profile/", device_type="L40"), 404)["message"]


def test_replicas_that_ended_are_listed_apart(api):
    host = Host.objects.create(name="gpu-1", heartbeat_at=NOON)
    common = {"pool": Pool.objects.get(), "host": host, "started_at": NOON}
    Replica.objects.create(**common, state="ready")
    Replica.objects.create(**common, state="failed", detail="No memory.", ended_at=NOON)
    assert [(r["state"], r["host"]) for r in api.results("pools/embed/replicas/")] == [
        ("ready", "gpu-1")
    ]
    assert [r["detail"] for r in api.results("pools/embed/replicas/", ended=1)] == ["No memory."]
    assert answer(api.patch(f"hosts/{host.pk}/", {"always_paid": True}))["always_paid"]


def test_an_operator_pauses_one_tuner_or_all(api):
    operator = Caller("operator")
    assert answer(operator.post("pools/embed/pause/"))["paused"]
    assert not answer(operator.get("tuning/"))["paused"]
    assert answer(operator.post("tuning/pause/"))["paused"]
    assert not answer(operator.post("pools/embed/resume/"))["paused"]
    assert not answer(operator.post("tuning/resume/"))["paused"]


def test_findings_are_those_of_the_last_review(api):
    finding = {"name": "cold-replicas", "summary": "Idle.", "evidence": {"quiet_utilization": 0.1}}
    Tuner.objects.update(findings=[finding])
    assert api.results("pools/embed/findings/") == [finding]


def test_a_threshold_is_set_alone(api):
    before = answer(api.get("tuning/"))["thresholds"]
    after = answer(api.patch("tuning/", {"thresholds": {"team_size": 7}}))["thresholds"]
    assert after == before | {"team_size": 7}
