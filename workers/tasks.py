"""Celery finds this module, and through it the package's tasks."""

from workers.billing import upkeep
from workers.bulk import tasks as bulk
from workers.fleet import tasks as fleet

__all__ = ["bulk", "fleet", "upkeep"]
