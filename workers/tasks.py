"""Celery finds this module, and through it the package's tasks."""

from workers.billing import upkeep

__all__ = ["upkeep"]
