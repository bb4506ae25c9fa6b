"""What holds on every route: paging, limits, the error format and idempotent creation."""

import json
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from tenants.models import InferenceKey, Receipt
from tests.callers import Caller, answer, error

ONCE = {"headers": {"Idempotency-Key": "order-17"}}


def test_following_next_gives_each_result_once(api):
    for number in range(3):
        answer(api.post("tenants/", {"slug": f"t{number}", "slo": {"latency_ms": 9}}), 201)
    page, slugs = answer(api.get("tenants/", page_size=2)), []
    while page:
        assert page["count"] == 5 and len(page["results"]) <= 2
        slugs += [tenant["slug"] for tenant in page["results"]]
        page = page["next"] and answer(api.client.get(page["next"]))
    assert slugs == ["acme", "globex", "t0", "t1", "t2"]
    error(api.get("tenants/", page=9), 404)
    error(api.get("tenants/", page_size="all"), 400)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ('{"slug": ', 400, "not valid JSON"),
        ('{"weight": NaN}', 400, "not valid JSON"),
        ('{"name": "\\ud800"}', 400, "not valid JSON"),
        ('{"name": "\\u0000"}', 400, "U+0000"),
        ("[]", 400, "JSON object"),
        ('{"a":' * 21 + "1" + "}" * 21, 400, "20 levels"),
        ("[" * 100_000, 400, "not valid JSON"),
        (json.dumps({"name": "x" * 2**21}), 413, "2 MiB"),
    ],
    ids=range(8),
)
def test_a_body_that_cannot_be_stored_is_refused(api, body, status, words):
    assert words in error(api.post("tenants/", body), status)["message"]


def test_mistakes_of_http_have_the_same_format_and_say_what_to_do(api):
    form = api.post("tenants/", "slug=a", content_type="application/x-www-form-urlencoded")
    assert "application/json" in error(form, 415)["message"]
    assert 'Did you mean "/api/v1/tenants/"?' in error(api.post("tenants", {}), 404)["message"]
    assert "schema" in error(api.get("nothing/"), 404)["message"]
    assert error(api.get("changes/12/"), 404)["message"] == 'There is no change "12".'
    error(api.get(f"changes/{10**30}/"), 404)
    error(api.put("tenants/acme/", {}), 405)
    assert Caller().get("tenants/")["WWW-Authenticate"] == "Bearer"


def test_a_list_of_tenants_takes_as_many_queries_for_many_as_for_two(api):
    def queries():
        with CaptureQueriesContext(connection) as made:
            for route in ("tenants/", "standings/", "keys/", "costs/", "pools/", "export/"):
                assert api.get(route).status_code == 200
        return len(made)

    answer(api.post("keys/", {"tenant": "acme"}), 201)
    few = queries()
    for number in range(5):
        answer(api.post("tenants/", {"slug": f"t{number}", "slo": {"latency_ms": 9}}), 201)
        answer(api.post("keys/", {"tenant": f"t{number}"}), 201)
    assert queries() == few


def test_a_creation_sent_twice_happens_once_and_its_secret_is_not_kept(api):
    first = answer(api.post("keys/", {"tenant": "acme"}, **ONCE), 201)
    again = api.post("keys/", {"tenant": "acme"}, **ONCE)
    assert answer(again, 201) == first | {"secret": None}
    assert again["Idempotent-Replayed"] == "true" and InferenceKey.objects.count() == 1
    assert first["secret"] not in str(Receipt.objects.get().body)
    error(api.post("keys/", {"tenant": "globex"}, **ONCE), 409)


def test_an_idempotency_key_belongs_to_one_token_for_one_day(api):
    answer(api.post("keys/", {"tenant": "acme"}, **ONCE), 201)
    answer(Caller("admin").post("keys/", {"tenant": "acme"}, **ONCE), 201)
    Receipt.objects.update(created_at=timezone.now() - timedelta(hours=25))
    answer(api.post("keys/", {"tenant": "acme"}, **ONCE), 201)
    assert InferenceKey.objects.count() == 3


def test_a_refused_creation_does_not_use_up_its_idempotency_key(api):
    error(api.post("tenants/", {"slug": "new"}, **ONCE), 400)
    answer(api.post("tenants/", {"slug": "new", "slo": {"latency_ms": 9}}, **ONCE), 201)
