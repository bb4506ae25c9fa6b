import pytest
from django.utils import timezone

from tests.workers import usage


@pytest.fixture
def a(db):
    return usage.tenant("a")


@pytest.fixture
def b(db):
    return usage.tenant("b")


@pytest.fixture
def shared(a, b):
    return usage.pool("shared", [a, b])


@pytest.fixture
def clock(monkeypatch):
    """Call it with a time, in the seconds of `usage.at`, for actions to take as now."""
    return lambda seconds: monkeypatch.setattr(timezone, "now", lambda: usage.at(seconds))
