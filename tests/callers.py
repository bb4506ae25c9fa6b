"""Callers of the REST API, and a small installation for them to call."""

from django.test import Client

from tenants.access import CONSOLE
from tenants.people import create_token, script_user

MODEL = {
    "runtime": "transformers",
    "name": "sentence-transformers/all-MiniLM-L6-v2",
    "task": "embeddings",
}
DECLARED = """\
tenants:
  - slug: acme
    slo: {latency_ms: 200}
  - slug: globex
    name: Globex Corporation
    slo: {latency_ms: 50, percentile: 95}
pools:
  - slug: embed
    tenants: [acme, globex]
    usd_per_device_hour: 0.526
    model: {runtime: transformers, name: sentence-transformers/all-MiniLM-L6-v2, task: embeddings}
    knobs: {max_batch: 4}
"""


def new_token(role, tenant=None):
    return create_token(script_user(role, tenant, by=CONSOLE), by=CONSOLE)[1]


class Caller:
    """Calls /api/v1/ in this process, with a token of one role."""

    def __init__(self, role=None, tenant=None, token=None):
        self.token = token or (role and new_token(role, tenant))
        self.client = Client(
            headers={"Authorization": f"Bearer {self.token}"} if self.token else {}
        )

    def get(self, route, **query):
        return self.client.get(f"/api/v1/{route}", query)

    def post(self, route, body="", **options):
        return self._send("post", route, body, **options)

    def patch(self, route, body):
        return self._send("patch", route, body)

    def put(self, route, body, **options):
        return self._send("put", route, body, **options)

    def delete(self, route):
        return self._send("delete", route, "")

    def results(self, route, **query):
        return answer(self.get(route, **query))["results"]

    def _send(self, method, route, body, content_type="application/json", **options):
        return getattr(self.client, method)(f"/api/v1/{route}", body, content_type, **options)


def answer(response, status=200):
    assert response.status_code == status, response.content
    return response.json() if response.content else None


def error(response, status):
    """The error of a refusal, which has the same shape on every route."""
    body = answer(response, status)
    assert body.keys() == {"error"} and body["error"].keys() == {"code", "message", "field"}
    return body["error"]
