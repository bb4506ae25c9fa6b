"""Every route, pages included, as every role."""

import json
import re
from http.cookies import SimpleCookie
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from django.db import connection, transaction
from django.test import Client
from django.test.utils import CaptureQueriesContext

from tenants.access import CONSOLE
from tenants.people import create_token, create_user
from tests.furnished import furnished, kind_of  # noqa: F401
from tests.routes import site_routes

ROLES = ["anyone", "tenant", "viewer", "operator", "admin"]
_LINE = re.compile(r"(\w+) +(\S+) +(\S+)(?: !(\d+))?(?: (\?\S+))?(?: (.+))?")
_WRITE = re.compile(r'(?:INSERT(?: OR \w+)? INTO|UPDATE|DELETE FROM) "(\w+)"')
# A session is no state of the product, and these two rows are made, empty, on first use.
_NOT_AUDITED = {"django_session", "tuning_tuningsettings", "workers_billingsettings"}


class Route(NamedTuple):
    role: str
    method: str
    path: str
    status: str | None
    query: str | None
    body: str | None

    @property
    def is_api(self):
        return self.path.startswith(("/api/", "/metrics")) and self.path != "/api/v1/docs/"

    def url(self, values):
        """A parameter's value is named by the word before it."""

        def filled(match):
            return f"{match[1]}/{values[kind_of(match[1], self.path)]}"

        return re.sub(r"([\w-]+)/\{\w+\}", filled, self.path) + (self.query or "")


def classified():
    for line in Path(__file__).with_name("route_roles.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            role, methods, *rest = _LINE.fullmatch(line).groups()
            yield from (Route(role, method, *rest) for method in methods.split(","))


class Visitor:
    """Has a session for pages and a token for the API. Whatever it writes is rolled back."""

    def __init__(self, role, values):
        self.role, self.user, self.headers, self.values = role, None, {}, values | {"tokens": 0}
        self.client = Client(raise_request_exception=False)
        if role != "anyone":
            tenant = "acme" if role == "tenant" else None
            self.user = create_user(f"the-{role}", role, by=CONSOLE, tenant=tenant)
            token, secret = create_token(self.user, by=CONSOLE)
            self.headers, self.values["tokens"] = {"Authorization": f"Bearer {secret}"}, token.pk
            self.client.force_login(self.user)
        self.cookies = {name: cookie.value for name, cookie in self.client.cookies.items()}

    def call(self, route, **values):
        """The response, and the tables that it wrote."""
        client, body = self.client, yaml.safe_load(route.body or "''")
        with transaction.atomic():
            client.cookies = SimpleCookie({} if route.is_api else self.cookies)
            with CaptureQueriesContext(connection) as queries:
                response = client.generic(
                    route.method,
                    route.url(self.values | values),
                    body if isinstance(body, str) else json.dumps(body),
                    "application/json",
                    headers=self.headers if route.is_api else {},
                )
                response.said = response.getvalue().decode()
            transaction.set_rollback(True)
        written = {found[1] for query in queries if (found := _WRITE.match(query["sql"]))}
        return response, written - _NOT_AUDITED

    def faults(self, route):
        response, written = self.call(route)
        status = response.status_code
        if ROLES.index(self.role) < ROLES.index(route.role):
            to_login = response.get("Location", "").startswith("/login/")
            if not (status == 403 if self.user else status == 401 or to_login) or written:
                yield f"is not refused: {status}, and it wrote {written}"
        elif not _is_served(route, status):
            yield f"answers {status}: {response.said[:200] if route.is_api else ''}"
        if written and (route.method == "GET" or "tenants_auditentry" not in written):
            yield f"writes {written}, on a GET or with no audit entry"
        if self.role == "tenant" and re.search("globex|theirs", response.said, re.IGNORECASE):
            yield "shows another tenant"


def _is_served(route, status):
    if route.is_api:
        return status == int(route.status) if route.status else 200 <= status < 300
    # A page may be a button, and any POST here is an empty form.
    return status in (200, 302, 400, 405)


def test_every_route_is_classified():
    assert {(route.method, route.path) for route in classified()} == site_routes()


@pytest.mark.parametrize("role", ROLES)
def test_each_route_serves_its_roles_alone_and_logs_what_it_writes(furnished, role):  # noqa: F811
    visitor = Visitor(role, furnished)
    faults = [f"{r.method} {r.path} {fault}" for r in classified() for fault in visitor.faults(r)]
    assert not faults, "\n".join(faults)


def test_to_the_tenant_role_another_tenant_is_like_one_that_does_not_exist(furnished):  # noqa: F811
    visitor = Visitor("tenant", furnished)
    stranger = Visitor("viewer", furnished).values["tokens"]
    theirs = {"tenants": "globex", "keys": furnished["keys"] - 1, "alerts": furnished["alerts"] - 1}
    theirs["tokens"] = stranger
    nobodys = {"tenants": "nobody", "keys": 987, "alerts": 987, "tokens": 987}
    routes = [r for r in classified() if re.search(rf"/({'|'.join(theirs)})/\{{", r.path)]
    assert len(routes) > 20
    for route in routes:
        other, missing = (visitor.call(route, **values)[0] for values in (theirs, nobodys))
        assert other.status_code == missing.status_code in (403, 404, 405), route


def test_a_session_does_not_reach_the_api_nor_a_token_the_pages(furnished):  # noqa: F811
    admin, browser = Visitor("admin", furnished), Client()
    browser.force_login(admin.user)
    assert browser.get("/api/v1/tenants/").status_code == 401
    assert Client(headers=admin.headers).get("/pools/").status_code == 302
