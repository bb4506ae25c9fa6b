"""A disk that can be filled, a clock that is wrong, and replicas' time as the kernel sees it."""

import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_LOOK_EVERY_S = 0.2


def faketime_library() -> Path | None:
    return next(Path("/usr/lib").glob("**/faketime/libfaketimeMT.so.1"), None)


def wrong_clock(ahead_s: int) -> dict[str, str]:
    return {
        "LD_PRELOAD": str(faketime_library()),
        "FAKETIME": f"{ahead_s:+d}",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "PYTHONPATH": str(Path(__file__).parent / "faketime"),
    }


def small_disk(folder: Path) -> Path:
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g,mode=755", "none", folder], check=True)
    return folder


@contextmanager
def full(disk: Path) -> Iterator[None]:
    """Whatever comes free meanwhile is taken too."""
    filler, done = disk / "filler", threading.Event()

    def fill() -> None:
        with filler.open("wb", buffering=0) as file:
            while not done.wait(0.05):
                with suppress(OSError):
                    while True:
                        file.write(bytes(2**20))

    thread = threading.Thread(target=fill)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        filler.unlink()


class Stopwatch:
    """How long this process's replicas have lived, to hold the bill against."""

    def __init__(self) -> None:
        self._lives: dict[int, tuple[float, float]] = {}
        self.alive: set[int] = set()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def replica_s(self) -> float:
        return sum(last_s - first_s for first_s, last_s in list(self._lives.values()))

    def _watch(self) -> None:
        while True:
            now_s, alive = time.monotonic(), set()
            for pid in psutil.pids():
                with suppress(OSError):
                    if b"workers.runtime" in _command_line(pid):
                        alive.add(pid)
                        self._lives[pid] = self._lives.get(pid, (now_s,))[0], now_s
            self.alive = alive
            time.sleep(_LOOK_EVERY_S)


def _command_line(pid: int) -> bytes:
    return Path(f"/proc/{pid}/cmdline").read_bytes()
