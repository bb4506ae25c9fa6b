import pytest

from tenants.credentials import digest
from tenants.models import AuditEntry, InferenceKey, Tenant
from tests.callers import answer, error

NEW = {"slug": "initech", "slo": {"latency_ms": 80}}


def test_a_new_tenant_needs_only_a_slug_and_an_slo(api):
    assert (
        answer(api.post("tenants/", NEW), 201).items()
        >= {
            "slug": "initech",
            "name": "initech",
            "slo": {"latency_ms": 80, "percentile": 99},
            "weight": 1,
            "monthly_cap_usd": None,
            "on_cap": "alert",
        }.items()
    )


@pytest.mark.parametrize(
    ("given", "shown"),
    [(500, "500"), ("500.10", "500.1"), (0.1, "0.1"), (0, "0"), (1e-6, "0.000001")],
)
def test_money_comes_back_as_an_exact_decimal_string(api, given, shown):
    answer(api.patch("tenants/acme/", {"monthly_cap_usd": given}))
    assert answer(api.get("tenants/acme/"))["monthly_cap_usd"] == shown


def test_a_patch_keeps_omitted_fields_and_logs_what_changed(api):
    globex = answer(api.patch("tenants/globex/", {"slo": {"latency_ms": 70}}))
    assert (globex["name"], globex["slo"]) == (
        "Globex Corporation",
        {"latency_ms": 70, "percentile": 95},
    )
    entry = AuditEntry.objects.filter(action="tenant.updated").get()
    assert entry.actor == "script-admin"
    assert entry.detail == {"changed": {"slo.latency_ms": {"from": 50, "to": 70}}}


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"wieght": 2}, "wieght", 'Did you mean "weight"?'),
        ({"slo": {"latency": 2}}, "slo.latency", 'Did you mean "latency_ms"?'),
        ({"slo": {"percentile": 99}}, "slo.latency_ms", "needs a latency_ms"),
        ({"slo": {"latency_ms": 0}}, "slo.latency_ms", "must be a number"),
        ({"slo": {"latency_ms": 5, "percentile": 100}}, "slo.percentile", "must be a number"),
        ({"slo": 200}, "slo", "must be a mapping"),
        ({"slug": "A/B"}, "slug", "lower-case"),
        ({"slug": "acme2\n"}, "slug", "lower-case"),
        ({"weight": True}, "weight", "must be a number"),
        ({"name": "a\nb"}, "name", "one line"),
        ({"monthly_cap_usd": -1}, "monthly_cap_usd", "dollars"),
        ({"monthly_cap_usd": "NaN"}, "monthly_cap_usd", "dollars"),
        ({"monthly_cap_usd": "0.0000001"}, "monthly_cap_usd", "6 decimals"),
        ({"on_cap": "alret"}, "on_cap", 'Did you mean "alert"?'),
    ],
)
def test_bad_input_names_its_field_and_creates_nothing(api, fields, field, words):
    refusal = error(api.post("tenants/", NEW | fields), 400)
    assert refusal["field"] == field and words in refusal["message"]
    assert Tenant.objects.count() == 2


def test_a_slug_is_used_once_and_never_changes(api):
    error(api.post("tenants/", NEW | {"slug": "acme"}), 409)
    assert error(api.patch("tenants/acme/", {"slug": "other"}), 400)["field"] == "slug"


def test_delete_archives_and_restore_undoes_it_without_the_old_keys(api):
    key = answer(api.post("keys/", {"tenant": "acme"}), 201)
    answer(api.delete("tenants/acme/"), 204)

    error(api.get("tenants/acme/"), 404)
    assert [t["slug"] for t in api.results("tenants/")] == ["globex"]
    assert [t["slug"] for t in api.results("tenants/", archived="true")] == ["acme"]
    assert answer(api.get("pools/embed/"))["tenants"] == ["globex"]
    assert "archived" in error(api.post("tenants/", NEW | {"slug": "acme"}), 409)["message"]
    assert "archived" in error(api.post("keys/", {"tenant": "acme"}), 400)["message"]

    assert answer(api.post("tenants/acme/restore/"))["archived_at"] is None
    assert answer(api.get(f"keys/{key['id']}/"))["revoked_at"]


def test_a_key_is_shown_once_and_stored_as_a_digest(api):
    key = answer(api.post("keys/", {"tenant": "acme", "name": "web"}), 201)
    assert InferenceKey.objects.get().digest == digest(key["secret"])
    for route in ("keys/", f"keys/{key['id']}/", "audit/", "export/"):
        assert key["secret"] not in api.get(route).text


def test_revoked_keys_can_be_told_from_the_rest(api):
    first, second = (answer(api.post("keys/", {"tenant": "acme"}), 201)["id"] for _ in "12")
    answer(api.delete(f"keys/{first}/"), 204)
    assert [key["id"] for key in api.results("keys/", revoked="false")] == [second]
    assert api.results("keys/", tenant="globex") == []
    assert error(api.get("keys/", revoked="maybe"), 400)["field"] == "revoked"


def test_a_key_cannot_expire_in_the_past(api):
    refusal = error(api.post("keys/", {"tenant": "acme", "expires_at": "2020-01-01"}), 400)
    assert refusal["field"] == "expires_at"
