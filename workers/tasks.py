"""Celery finds this module, and through it the package's tasks."""

from workers.billing import upkeep
from workers.bulk import tasks as bulk

__all__ = ["bulk", "upkeep"]
