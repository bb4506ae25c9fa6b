"""What this process tells the others of its machine, and the one clock that they all share."""

import shutil
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db import connection
from django.utils import timezone


def database_now() -> datetime:
    if connection.vendor == "sqlite":
        return timezone.now()  # It is on this machine.
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        return cursor.fetchone()[0]


def own_vitals() -> dict[str, Any]:
    """The fields of a `Vitals` row, as they are now."""
    before, shared, after = timezone.now(), database_now(), timezone.now()
    # Only what a slow answer cannot explain.
    ahead_s = (min(max(shared, before), after) - shared).total_seconds()
    return {
        "heartbeat_at": shared,
        "clock_ahead_s": round(ahead_s, 3),
        "disk_free_mib": round(shutil.disk_usage(settings.HOME).free / 2**20),
        "has_stopped": False,
    }
