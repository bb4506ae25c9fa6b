import json
import runpy

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db.migrations.recorder import MigrationRecorder

from tests.stack import ROOT, Stack

STRONG = {"PRODUCTION": "true", "SECRET_KEY": "abcde" * 10, "LINK_SECRET": "vwxyz" * 10}


def settings_with(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"BATCHWRIGHT_{name}", value)
    return runpy.run_path(str(ROOT / "controlplane/settings/production.py"))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"LINK_SECRET": ""}, "BATCHWRIGHT_LINK_SECRET is not set"),
        ({"SECRET_KEY": "abcdefg" * 7}, "BATCHWRIGHT_SECRET_KEY is too weak"),
        ({"SECRET_KEY": "ab" * 40}, "BATCHWRIGHT_SECRET_KEY is too weak"),
        ({"LINK_SECRET": STRONG["SECRET_KEY"]}, "are the same"),
        ({"TRUSTED_PROXY": "nginx"}, 'BATCHWRIGHT_TRUSTED_PROXY: "nginx" is neither'),
        ({"PUBLIC_URL": "https://"}, "BATCHWRIGHT_PUBLIC_URL: it must look like"),
    ],
)
def test_production_refuses(monkeypatch, variables, words):
    with pytest.raises(ImproperlyConfigured, match=words):
        settings_with(monkeypatch, STRONG | variables)


@pytest.mark.parametrize("host", ["dash.example.com", "[fd00::1]"])
def test_the_public_address_is_allowed_and_trusted(monkeypatch, host):
    read = settings_with(monkeypatch, {"PUBLIC_URL": f"https://{host}:8443/"})
    assert host in read["ALLOWED_HOSTS"]
    assert read["CSRF_TRUSTED_ORIGINS"] == [f"https://{host}:8443"]


def test_production_passes_djangos_deployment_checks_with_none_silenced(tmp_path):
    done = Stack(tmp_path, **STRONG).command("check", "--deploy", "--fail-level", "WARNING")
    assert done.stdout == "System check identified no issues (0 silenced).\n"


def test_without_its_secrets_nothing_starts_and_the_doctor_says_why(tmp_path):
    stack = Stack(tmp_path, PRODUCTION="true")
    web, doctor = stack.command("web", check=False), stack.command("doctor", "--json", check=False)
    (message,) = web.stderr.splitlines()
    assert "SECRET_KEY is not set and BATCHWRIGHT_LINK_SECRET is not set" in message
    assert "openssl rand -hex 32" in json.loads(doctor.stdout)["checks"][0]["symptoms"][0]["what"]
    assert (web.returncode, doctor.returncode, list(stack.home.iterdir())) == (1, 1, [])


def test_a_database_that_lacks_a_migration_is_alive_but_not_ready(db, client):
    assert client.get("/readyz").status_code == 200
    MigrationRecorder.Migration.objects.filter(app="controlplane").delete()
    ready = client.get("/readyz")
    assert (ready.status_code, ready.json()) == (503, {"status": "not migrated"})
    assert client.get("/healthz").status_code == 200
