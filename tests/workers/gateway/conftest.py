import pytest

from tests.stack import Stack
from tests.workers.gateway.served import Served


@pytest.fixture(scope="package")
def _running(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("gateway"), MAX_BODY_BYTES=2**20).migrated() as stack:
        yield Served(stack.start())


@pytest.fixture
def served(_running):
    logged = len(_running.stack.output)
    yield _running
    _running.archive_pools()
    print(output := _running.stack.output[logged:])
    assert "workers/gateway/" not in output  # No traceback of the gateway's.
