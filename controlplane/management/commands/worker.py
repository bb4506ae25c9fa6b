import os
import socket
import warnings
from argparse import ArgumentParser
from typing import Any, get_args

from celery.exceptions import SecurityWarning

from controlplane.celery import app
from controlplane.management import base
from controlplane.processes.children import children, end_with_parent, stop_signal
from workers.periodic import Queue


class Command(base.Command):
    help = "Run only the Celery workers, and with them this host's replicas."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--queue",
            choices=get_args(Queue),
            help="Run one of the two workers: `control` runs replicas and applies changes, "
            "and `work` plans and runs bulk jobs.",
        )

    def handle(self, queue: Queue | None, **options: Any) -> None:
        end_with_parent()
        if queue:
            _run_worker(queue)
            return
        stop = stop_signal()
        with children([["worker", "--queue", name] for name in get_args(Queue)]) as workers:
            while not stop.wait(0.5):
                for worker in workers:
                    worker.keep_running()


def _run_worker(queue: Queue) -> None:
    if queue == "control":
        from workers.hosting.bootstep import ReplicaSupervisor

        app.steps["worker"].add(ReplicaSupervisor)
    else:
        os.nice(3)  # Yield to serving, but not so far that an overloaded pool never gets its plan.
    warnings.simplefilter("ignore", SecurityWarning)  # It is about pickle, which is not accepted.
    # Threads, because nothing may fork once a replica's supervisor or a database connection exists.
    app.Worker(
        hostname=f"{queue}@{socket.gethostname()}",
        queues=[queue],
        pool_cls="threads",
        concurrency=4,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
