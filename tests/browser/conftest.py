import pytest

from tenants.access import CONSOLE
from tenants.people import set_login
from tests.browser.chromium import log_in, page  # noqa: F401
from tests.controlplane.pages.installation import site  # noqa: F401


@pytest.fixture
def enter(live_server, page):  # noqa: F811
    """Logs `page` in with a role, on a server in this process."""

    def enter(role):
        log_in(page, live_server.url, role, set_login(role, role, by=CONSOLE))
        return live_server.url

    yield enter
    # A refresh must not reach the database while it is being emptied.
    page.goto("about:blank")
