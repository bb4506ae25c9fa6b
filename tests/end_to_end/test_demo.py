"""How the demo fails. `test_install.py` runs it through."""

import pytest

from tests.end_to_end.traffic import declared
from tests.stack import free_port

pytestmark = pytest.mark.stack


def test_an_unreachable_hub_ends_the_demo_with_a_clear_message(stack):
    stack.env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "HF_HOME": str(stack.folder / "hub"),
    }
    done = stack.command(
        "demo", "--port", stack.port, "--gateway-port", stack.gateway_port, check=False
    )
    assert done.returncode == 1
    assert "The demo's model did not load" in done.stderr
    assert "hub" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_the_demo_leaves_a_users_own_tenant_alone(stack):
    stack.apply({"tenants": [declared({})["tenants"][0] | {"slug": "chat"}]})
    done = stack.command(
        "demo", "--port", stack.port, "--gateway-port", stack.gateway_port, check=False
    )
    assert done.returncode == 1
    assert 'already has its own "chat"' in done.stderr
