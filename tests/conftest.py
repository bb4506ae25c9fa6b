import pytest

from tenants.access import Actor, Role
from tests.stack import Stack


@pytest.fixture
def admin():
    return Actor("an-admin", Role.ADMIN)


@pytest.fixture
def operator():
    return Actor("an-operator", Role.OPERATOR)


@pytest.fixture
def viewer():
    return Actor("a-viewer", Role.VIEWER)


@pytest.fixture
def stack(tmp_path):
    """Not started yet, so that a test can apply its pools first."""
    with Stack(tmp_path) as running:
        yield running
