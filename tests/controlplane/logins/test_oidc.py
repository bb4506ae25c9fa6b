"""A real `batchwright web` against a local OpenID provider."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
from oidc_provider_mock import run_server_in_thread

from tests.stack import HTTP, ROOT, Stack, free_port, wait_for

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module", autouse=True)
def provider():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "AUTHLIB_INSECURE_TRANSPORT", "1")
        with run_server_in_thread() as server:
            yield f"http://localhost:{server.server_port}"


@contextmanager
def web(folder, issuer, **settings):
    def answers():
        assert stack.process.poll() is None
        with suppress(httpx.TransportError):
            return HTTP.get(f"{stack.url}/login/").is_success

    client = {"OIDC_CLIENT_ID": "batchwright", "OIDC_CLIENT_SECRET": "a-test"}
    with Stack(folder, OIDC_ISSUER=issuer, **client, **settings).migrated() as stack:
        command = [sys.executable, ROOT / "manage.py", "web", "--port", str(stack.port)]
        stack.process = subprocess.Popen(command, env=stack.env)
        wait_for(answers)
        yield stack


@pytest.fixture(scope="module")
def site(provider, tmp_path_factory):
    with web(tmp_path_factory.mktemp("oidc"), provider) as stack:
        for name in ("ada@example.com", "gone@example.com", "root"):
            stack.api().post("users/", json={"username": name, "role": "admin"}).raise_for_status()
        stack.api().delete("users/gone@example.com/").raise_for_status()
        yield stack


def start(site, browser, **form):
    assert 'action="/login/oidc/"' in browser.get(f"{site.url}/login/").text
    token = {"csrfmiddlewaretoken": browser.cookies["csrftoken"]}
    return browser.post(f"{site.url}/login/oidc/", data=form | token)


def log_in(site, provider, email, verified=True, **form):
    """The answer to the provider's redirect, and whether there is a session after it."""
    with httpx.Client(timeout=60, trust_env=False) as browser:
        claims = {"email": email, "email_verified": verified}
        browser.put(f"{provider}/users/someone", json=claims).raise_for_status()
        consent = browser.post(
            start(site, browser, **form).headers["Location"], data={"sub": "someone"}
        )
        back = browser.get(consent.headers["Location"])
        return back, browser.get(f"{site.url}/password/").is_success


def test_a_verified_address_logs_in_as_the_user_of_that_name(site, provider):
    back, logged_in = log_in(site, provider, "Ada@Example.com", next="/api/v1/docs/")
    assert logged_in and back.headers["Location"] == "/api/v1/docs/"
    [entry] = site.get("audit/", action="user.logged_in")["results"]
    assert (entry["actor"], entry["detail"]) == ("ada@example.com", {"method": "OIDC"})


@pytest.mark.parametrize(
    ("email", "verified", "words"),
    [
        ("ada@example.com", False, "no verified e-mail"),
        ("root", True, "no verified e-mail"),
        ("stranger@example.com", True, "has no login here"),
        ("gone@example.com", True, "has no login here"),
    ],
)
def test_anyone_else_is_told_why_not(site, provider, email, verified, words):
    back, logged_in = log_in(site, provider, email, verified)
    assert not logged_in and back.status_code == 403 and words in back.text


def test_a_callback_that_this_browser_did_not_start_is_refused(site):
    with httpx.Client(timeout=60, trust_env=False) as browser:
        consent = browser.post(start(site, browser).headers["Location"], data={"sub": "someone"})
    assert HTTP.get(consent.headers["Location"]).status_code == 403


def test_a_default_role_makes_the_login_and_a_provider_that_is_down_is_named(tmp_path):
    port = free_port()
    issuer, settings = (
        f"http://localhost:{port}",
        {"OIDC_DEFAULT_ROLE": "viewer", "OIDC_TRUST_EMAIL": 1},
    )
    with (
        web(tmp_path, issuer, **settings) as site,
        httpx.Client(timeout=60, trust_env=False) as browser,
    ):
        assert "Single sign-on cannot be reached" in start(site, browser).text
        with run_server_in_thread(port):
            assert log_in(site, issuer, "new@example.com", verified=False)[1]
        assert site.get("users/new@example.com/")["role"] == "viewer"
