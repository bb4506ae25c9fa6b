from datetime import timedelta

import pytest
from django.utils import timezone

from tests.callers import MODEL, answer, error
from workers.models import Pool, PoolStatus

NEW = {"slug": "rank", "tenants": ["acme"], "model": MODEL}


def test_a_pool_reads_as_it_was_declared_with_the_defaults(api):
    pool = answer(api.get("pools/embed/"))
    assert (pool["tenants"], pool["model"]) == (["acme", "globex"], MODEL)
    assert (pool["usd_per_device_hour"], pool["ready_replicas"]) == ("0.526", 0)
    assert pool["knobs"].items() >= {"max_batch": 4, "batch_timeout_ms": 20}.items()
    assert pool["tuning"].items() >= {"mode": "approve", "cooldown_s": 86400}.items()


@pytest.mark.parametrize(("age_s", "ready"), [(1, 2), (60, 0)])
def test_ready_replicas_are_those_of_a_gateway_that_still_reports(api, age_s, ready):
    PoolStatus.objects.create(
        pool=Pool.objects.get(),
        reported_at=timezone.now() - timedelta(seconds=age_s),
        live_revision=1,
        wanted_replicas=3,
        ready_replicas=2,
        queue_depth=0,
    )
    assert answer(api.get("pools/embed/"))["ready_replicas"] == ready


def test_a_patch_of_knobs_is_refused_whole(api):
    refusal = error(api.patch("pools/embed/", {"tenants": [], "knobs": {"max_batch": 8}}), 400)
    assert refusal["field"] == "knobs" and "changes/" in refusal["message"]
    assert answer(api.get("pools/embed/"))["tenants"] == ["acme", "globex"]


def test_a_patch_sets_tenants_price_and_tuning_at_once(api):
    edit = {"tenants": ["acme"], "usd_per_device_hour": "1.25", "tuning": {"mode": "off"}}
    pool = answer(api.patch("pools/embed/", edit))
    assert (pool["tenants"], pool["usd_per_device_hour"]) == (["acme"], "1.25")
    assert (pool["tuning"]["mode"], pool["tuning"]["observe_s"]) == ("off", 3600)


def test_a_new_model_version_is_a_proposed_change(api):
    assert answer(api.patch("pools/embed/", {"model": {"revision": "v2"}}))["model"] == MODEL
    [change] = api.results("changes/")
    assert (change["knob"], change["to"]) == ("model", MODEL | {"revision": "v2"})


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"tenants": ["acne"]}, "tenants", 'Did you mean "acme"?'),
        ({"tenants": "acme"}, "tenants", "must be a list"),
        ({"knobs": {"batch_timeout": 5}}, "knobs.batch_timeout", '"batch_timeout_ms"?'),
        ({"knobs": {"min_replicas": 9}}, "knobs.min_replicas", "above max_replicas"),
        ({"knobs": {"fallback_pool": "embde"}}, "knobs.fallback_pool", 'Did you mean "embed"?'),
        ({"tuning": {"mode": "automatic"}}, "tuning.mode", "auto"),
        (
            {"model": {"runtime": "python", "entrypoint": "os:getcwd"}},
            "model.entrypoint",
            "MODEL_PATH",
        ),
        ({"tunning": {}}, "tunning", 'Did you mean "tuning"?'),
    ],
)
def test_bad_input_names_its_field_and_creates_nothing(api, fields, field, words):
    refusal = error(api.post("pools/", NEW | fields), 400)
    assert refusal["field"] == field and words in refusal["message"]
    assert Pool.objects.count() == 1


def test_a_pool_that_another_spills_into_cannot_be_archived(api):
    answer(api.post("pools/", NEW | {"knobs": {"fallback_pool": "embed"}}), 201)
    assert '"rank"' in error(api.delete("pools/embed/"), 409)["message"]
    answer(api.delete("pools/rank/"), 204)
    answer(api.delete("pools/embed/"), 204)
    assert api.results("pools/") == [] and Pool.objects.count() == 2
    answer(api.post("pools/embed/restore/"))
    assert [pool["slug"] for pool in api.results("pools/", tenant="globex")] == ["embed"]
