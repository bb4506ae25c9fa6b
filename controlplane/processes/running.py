"""The lock that lets one `up` use a home, and tells other commands where its gateway is."""

import fcntl
import http.client
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from django.conf import settings

from tenants.errors import Conflict


@contextmanager
def claim_home(gateway_url: str) -> Iterator[None]:
    with _lock_file().open("a") as lock:
        if not _try_lock(lock):
            raise Conflict(
                f"Batchwright is already running on {settings.HOME}. "
                "Stop it, or set BATCHWRIGHT_HOME to another folder."
            )
        lock.truncate(0)
        lock.write(gateway_url)
        lock.flush()
        yield


def gateway_url() -> str:
    """The gateway of the `up` that runs on this home; with none, BATCHWRIGHT_GATEWAY_URL."""
    with _lock_file().open("a") as lock:
        return settings.GATEWAY_URL if _try_lock(lock) else _lock_file().read_text()


def is_healthy(url: str) -> bool:
    parts = urlsplit(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = connect(parts.netloc, timeout=2)
    try:
        connection.request("GET", "/healthz")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _lock_file() -> Path:
    return settings.HOME / "up.lock"


def _try_lock(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
