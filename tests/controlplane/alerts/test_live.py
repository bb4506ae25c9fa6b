"""A cap and its alert, through the real processes of `batchwright up`."""

from decimal import Decimal

import pytest
from standardwebhooks import Webhook

from tests.end_to_end.traffic import declared
from tests.stack import wait_for


@pytest.mark.stack
def test_a_tenant_that_reaches_its_cap_is_refused_and_the_webhook_hears_of_it(stack, receiver):
    stack.env["BATCHWRIGHT_SECRET_HOOK"] = receiver.key
    hook = {"slug": "hook", "type": "webhook", "secret": "BATCHWRIGHT_SECRET_HOOK"}
    document = declared({}, mode="off")
    document["destinations"] = [hook | {"url": f"http://{receiver.address}/", "kinds": ["cap"]}]
    # A batch takes some 20 ms at a dollar a second, so about 25 requests use it up.
    document["tenants"][0] |= {"monthly_cap_usd": "0.5", "on_cap": "reject"}
    stack.apply(document)
    key = stack.key("acme")
    stack.start().wait_ready("embed")
    statuses = []

    def reached():
        statuses.append(stack.infer("acme", "embed", key, "x").status_code)
        return ("alert.fired", "acme has reached its cost cap") in receiver.told()

    wait_for(reached, 60, "the cap's alert")
    [acme] = stack.get("costs/")["tenants"]
    assert (set(statuses), statuses[-1], acme["requests"]) == ({200, 429}, 429, statuses.count(200))
    assert Decimal("0.5") <= Decimal(acme["usd"]) < Decimal("0.6")
    assert Webhook(receiver.key).verify(receiver.posts[-1].body, receiver.posts[-1].headers)

    stack.api().patch("tenants/acme/", json={"monthly_cap_usd": None}).raise_for_status()
    ended = ("alert.ended", "acme has reached its cost cap")
    wait_for(lambda: ended in receiver.told(), 60, "the alert's end")
    assert stack.infer("acme", "embed", key, "x").status_code == 200
    assert "Traceback" not in stack.output
