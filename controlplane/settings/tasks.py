"""Celery. Periodic tasks declare their own interval: see `workers.periodic`."""

from controlplane.settings.base import HOME

CELERY_BROKER_TRANSPORT = "controlplane.broker:Transport"
CELERY_BROKER_TRANSPORT_OPTIONS = {"folder": str(HOME / "broker"), "polling_interval": 0.2}
CELERY_BEAT_SCHEDULER = "celery.beat:Scheduler"
CELERY_TASK_DEFAULT_QUEUE = "control"
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_HIJACK_ROOT_LOGGER = False
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
