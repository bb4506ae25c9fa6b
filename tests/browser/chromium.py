"""A page in a real Chromium. Import the `page` fixture into a test module or a conftest."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def watch(page):
    """A list that gathers the page's console errors, exceptions and requests to other hosts."""
    faults = []

    def on_request(request):
        if urlsplit(request.url).hostname not in ("localhost", "127.0.0.1", None):
            faults.append(f"A request to another host: {request.url}")

    page.on("request", on_request)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    return faults


@pytest.fixture
def page(monkeypatch):
    """The test fails on any of `page.faults` that it has not removed."""
    # Playwright keeps an event loop running in this thread, which Django takes for async code.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    with chromium() as browser:
        opened = browser.new_page(viewport={"width": 1360, "height": 900})
        opened.set_default_timeout(60_000)
        opened.faults = watch(opened)
        yield opened
        assert not opened.faults


def log_in(page, url, name, password):
    page.goto(f"{url}/login/")
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    page.get_by_role("button", name="Log out").wait_for()
