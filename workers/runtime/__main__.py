"""A replica: `python -m workers.runtime REPORT_FD PULSE_FD`, with a Launch on standard input."""

import ctypes
import logging
import os
import signal
import sys
import threading

from tenants.errors import Refusal
from workers.runtime.launch import Launch
from workers.runtime.models.base import LoadError, Permissions
from workers.runtime.models.loading import load_model
from workers.runtime.profiling import measure_profile
from workers.runtime.reports import Pulse, Reporter
from workers.runtime.serving import Server

_PR_SET_PDEATHSIG = 1


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    report, pulse = Reporter(int(sys.argv[1])), Pulse(int(sys.argv[2]))
    launch = Launch.from_line(sys.stdin.buffer.readline())
    _die_with_supervisor()
    try:
        _run(launch, report, pulse)
    except (LoadError, Refusal) as error:
        report(error=str(error))
        sys.exit(1)
    except BaseException as error:
        report(error=f"{type(error).__name__}: {str(error)[:2000]}")
        raise


def _run(launch: Launch, report: Reporter, pulse: Pulse) -> None:
    permissions = Permissions(launch.model_path, launch.allow_remote_code, launch.allow_pickle)
    model = load_model(launch.model, permissions, lambda text: report(detail=text))
    if launch.profile == "measure" and model.examples:
        profile = measure_profile(model, lambda text: report(state="profiling", detail=text))
        report(profile=profile.to_json())
    server = Server(model, launch, report, pulse)
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    report(is_loaded=True)
    server.run()


def _die_with_supervisor() -> None:
    """Standard input closes when the supervisor dies, however it dies."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.killpg(os.getpid(), signal.SIGKILL)  # With any process that the model started.

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # This also reaches a model that never lets another thread run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


main()
