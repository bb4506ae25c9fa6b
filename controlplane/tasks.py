"""Celery finds this module, and through it the package's tasks."""

from controlplane.alerts import tasks as alerts

__all__ = ["alerts"]
