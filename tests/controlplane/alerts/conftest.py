from datetime import timedelta

import pytest
from django.utils import timezone

from controlplane.alerts.actions import save_destination
from tests.alert_receiver import Receiver
from workers.models import GatewayLease, Host


@pytest.fixture
def fleet_is_up(db):
    """Or every test with a pool would also hear that nothing serves it."""
    up = {"heartbeat_at": timezone.now() + timedelta(hours=1)}
    Host.objects.create(name="gpu-1", **up)
    GatewayLease.objects.create(name="default", **up)


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def hook(db, receiver, admin, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_SECRET_HOOK", receiver.key)
    fields = {"slug": "hook", "type": "webhook", "secret": "BATCHWRIGHT_SECRET_HOOK"}
    return save_destination(fields | {"url": f"http://{receiver.address}/in/"}, by=admin)
