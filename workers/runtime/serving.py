"""A replica's loop: take a batch, run it, answer, until it is drained."""

import logging
import time
from contextlib import closing

from workers.runtime.launch import Launch
from workers.runtime.link import DIAL_TIMEOUT_S, Link
from workers.runtime.memory import MemoryMeter
from workers.runtime.models.base import Model, is_out_of_memory, run_batch
from workers.runtime.protocol import BadMessage, Batch, Drain, Drained, Failure, Result, encode
from workers.runtime.reports import Pulse, Reporter
from workers.runtime.sizes import input_size

logger = logging.getLogger(__name__)

IDLE_WAIT_S = 0.2
REDIAL_S = 0.2
# Sampling this seldom keeps learning a profile off the cost of a fast model's batches.
SAMPLE_EVERY_S = 0.05
LOG_EVERY_S = 10


class Server:
    def __init__(self, model: Model, launch: Launch, report: Reporter, pulse: Pulse) -> None:
        self._model, self._launch, self._report, self._pulse = model, launch, report, pulse
        self._memory = MemoryMeter()
        self._is_stopping = False
        self._sample_at = 0.0 if launch.profile == "learn" else float("inf")
        self._log_at = 0.0
        self._note = ""

    def stop(self) -> None:
        """Drain, then let `run` return. Safe in a signal handler."""
        self._is_stopping = True

    def run(self) -> None:
        """The model stays loaded while the gateway is away."""
        url, told = self._launch.gateway_url, ""
        while not self._is_stopping:
            self._pulse.beat(4 * DIAL_TIMEOUT_S)
            try:
                with closing(Link(url, self._launch.hello)) as link:
                    told, self._note = "", self._model.note
                    self._report(state="ready", is_linked=True, detail=self._note)
                    self._serve(link)
            except (OSError, BadMessage) as error:
                detail = f"Waiting for the gateway at {url}: {error}"
                if detail != told:
                    self._report(is_linked=False, detail=detail)
                if told:  # The first try after a lost link is made at once.
                    time.sleep(REDIAL_S)
                told = detail

    def _serve(self, link: Link) -> None:
        is_draining = False
        while True:
            if self._is_stopping and not is_draining:
                link.send(encode(Drain()))
                is_draining = True
            self._pulse.beat(IDLE_WAIT_S + 1)  # With a second for a busy host to wake it.
            message = link.receive(IDLE_WAIT_S)
            if isinstance(message, Batch):
                self._pulse.beat()
                link.send(self._answer(message))
                if self._model.note != self._note:
                    self._note = self._model.note
                    self._report(detail=self._note)
            elif isinstance(message, Drained):
                return

    def _answer(self, batch: Batch) -> bytes:
        started = time.perf_counter()
        # Taken first, because a model may change the list that it is given.
        shape = _shape(batch) if started >= self._sample_at else None
        try:
            outputs = run_batch(self._model, batch.inputs, batch.group_by_length)
            took_s = time.perf_counter() - started
            frame = encode(Result(outputs, round(took_s * 1e6), self._memory.recent_peak_mib()))
        except Exception as error:
            return encode(self._failure(error, round((time.perf_counter() - started) * 1e6)))
        if shape:
            self._sample_at = started + SAMPLE_EVERY_S
            self._report(sample=[*shape, took_s * 1000, self._memory.recent_peak_mib()])
        return frame

    def _failure(self, error: Exception, device_us: int) -> Failure:
        message = str(error)[:500].encode(errors="replace").decode()
        if is_out_of_memory(error):
            return Failure("out_of_memory", message or "Out of memory.", device_us)
        if isinstance(error, ValueError):
            return Failure("refused", message or "The model refused the input.", device_us)
        if time.monotonic() >= self._log_at:
            self._log_at = time.monotonic() + LOG_EVERY_S
            logger.error("The model of pool %s failed.", self._launch.hello.pool, exc_info=error)
        if isinstance(error, BadMessage):
            return Failure("failed", f"The model's output cannot be sent: {message}", device_us)
        if "CUDA error" in message:  # Such an error sticks to the process: every batch would fail.
            raise SystemExit(message)
        return Failure("failed", f"{type(error).__name__}: {message}", device_us)


def _shape(batch: Batch) -> tuple[int, int]:
    sizes = [input_size(one) for one in batch.inputs]
    return len(sizes), round(sum(sizes) / len(sizes)) if batch.group_by_length else max(sizes)
