import pytest

from controlplane.alerts.actions import save_destination
from tests.alert_receiver import Receiver


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def hook(db, receiver, admin, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_SECRET_HOOK", receiver.key)
    fields = {"slug": "hook", "type": "webhook", "secret": "BATCHWRIGHT_SECRET_HOOK"}
    return save_destination(fields | {"url": f"http://{receiver.address}/in/"}, by=admin)
