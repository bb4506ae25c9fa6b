import pytest

from tests.end_to_end.traffic import declared
from tests.stack import free_port, wait_for

pytestmark = pytest.mark.stack


def test_the_demo_serves_the_real_model_and_proposes_batching(stack):
    stack.start("demo")
    stack.wait_ready("demo", timeout_s=400)
    change = wait_for(lambda: stack.get("changes/", pool="demo")["results"], 180, "a proposal")[-1]
    assert (change["knob"], change["from"], change["state"]) == ("max_batch", 1, "proposed")
    costs = stack.get("costs/")["tenants"]
    assert {t["tenant"] for t in costs if t["requests"]} == {"chat", "search", "bulk"}
    assert stack.stop() == 0
    assert "Traceback" not in stack.output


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
