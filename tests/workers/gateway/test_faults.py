import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.stack import Stack, wait_for
from tests.workers.gateway.served import AT_ONCE, OBEDIENT, Served
from workers.runtime import protocol

pytestmark = pytest.mark.stack

FULL_BATCHES = {"batch_timeout_ms": 2000}


@pytest.mark.parametrize(
    ("command", "status", "outcome"),
    [("refuse", 422, "refused"), ("fail", 500, "failed"), ("drop", 500, "failed")],
)
def test_one_bad_input_in_a_batch_of_32_fails_alone(served, command, status, outcome):
    client = served.pool(max_batch=32, **FULL_BATCHES)
    answers = client.together([{"n": n, command: n == 13, "each_ms": 1} for n in range(32)])
    assert answers.pop(13).status == status
    assert [answer.output["n"] for answer in answers] == [n for n in range(32) if n != 13]
    assert {answer.output["batch"] for answer in client.together([{}] * 32)} == {32}
    wait_for(lambda: served.stored(client.pool, "answered") == 63)
    assert served.stored(client.pool, outcome) == 1
    assert 0 < served.stored(client.pool, "retry_us") < served.stored(client.pool, "device_us")


def test_an_input_that_kills_its_replica_fails_alone(served):
    client = served.pool(max_batch=2, min_replicas=2, **FULL_BATCHES)
    deadly, neighbour = client.together([{"die": True}, {}])
    assert (deadly.status, neighbour.status) == (500, 200)


def test_a_hung_batch_is_run_again_elsewhere(served, tmp_path):
    client = served.pool(min_replicas=2, hang_timeout_s=1, **AT_ONCE)
    answer = client.one({"hang_once": str(tmp_path / "hung")})
    assert answer.status == 200
    assert 1000 <= answer.latency_ms < 5000


def test_out_of_memory_splits_the_batch_and_lowers_the_usable_size(served):
    client = served.pool(max_batch=16, **FULL_BATCHES)
    assert {answer.output["batch"] for answer in client.together([{"fits": 5}] * 16)} == {4}
    wait_for(lambda: served.rows("poolstatus", client.pool)[0]["usable_batch"] == 4)
    assert {answer.output["batch"] for answer in client.together([{"fits": 5}] * 16)} == {4}
    wait_for(lambda: sum(r["out_of_memory"] for r in served.rows("poolwindow", client.pool)) == 3)


def test_no_request_is_lost_to_knobs_scaling_a_rollout_or_a_killed_replica(served):
    client = served.pool(max_batch=1, max_replicas=3, scale_cooldown_s=0, scale_load=1)
    with client.load(8, {"batch_ms": 5}) as answers:
        wait_for(lambda: answers)
        first_pid = answers[0].output["pid"]
        served.set_knobs(client.pool, max_batch=4, batch_timeout_ms=7)
        wait_for(
            lambda: any(a.output["batch"] == 4 and a.output["pid"] == first_pid for a in answers)
        )
        served.set_knobs(client.pool, min_replicas=3)
        served.wait_replicas(client.pool, 3)
        served.set_knobs(client.pool, min_replicas=1, max_replicas=1)
        served.wait_replicas(client.pool, 1)
        os.kill(killed_pid := answers[-1].output["pid"], signal.SIGKILL)
        wait_for(lambda: answers[-1].output["pid"] != killed_pid)
        old_pid = answers[-1].output["pid"]
        served.set_knobs(client.pool, model=OBEDIENT | {"example_input": "a new version"})
        wait_for(lambda: answers[-1].output["pid"] != old_pid)
    assert {answer.status for answer in answers} == {200}
    wait_for(lambda: served.stored(client.pool, "answered") == len(answers))


def test_it_serves_on_while_the_database_fails_and_then_writes_what_it_held_back(served):
    client = served.pool(**AT_ONCE)
    with closing(served.database()) as database:
        tables = ("workers_tenantwindow", "tenants_inferencekey")
        for table in tables:
            database.execute(f"ALTER TABLE {table} RENAME TO {table}_away")
        try:
            with client.load(2, {"batch_ms": 5}) as answers:
                wait_for(lambda: "cannot write to the database" in served.stack.output)
                wait_for(lambda: "cannot read from the database" in served.stack.output)
                count = len(answers)
                wait_for(lambda: len(answers) > count + 100)
        finally:
            for table in tables:
                database.execute(f"ALTER TABLE {table}_away RENAME TO {table}")
    assert {answer.status for answer in answers} == {200}
    wait_for(lambda: served.stored(client.pool, "answered") == len(answers))


def test_a_replica_with_the_wrong_secret_gets_no_batch(served):
    client = served.pool(ready=False)
    with connect(f"ws{served.stack.gateway_url[4:]}{protocol.PATH}", proxy=None) as link:
        link.send(protocol.encode(protocol.Hello("wrong", client.pool, "v", "1", "cpu", "cpu")))
        with pytest.raises(ConnectionClosed) as closed:
            link.recv(10)
    assert closed.value.rcvd.code == protocol.REJECTED


def test_stopping_answers_what_is_queued_and_stores_it(tmp_path):
    with Stack(tmp_path).migrated() as stack:
        served = Served(stack.start())
        client = served.pool(batch_timeout_ms=50_000)
        with ThreadPoolExecutor() as threads:
            sending = threads.submit(client.together, [{}] * 5)
            wait_for(lambda: served.metric("queue_depth") == 5)
            stack.stop()
        assert [answer.status for answer in sending.result()] == [200] * 5
        assert served.stored(client.pool, "answered") == 5
