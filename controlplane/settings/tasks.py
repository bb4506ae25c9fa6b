"""Celery. Periodic tasks declare their own interval: see `workers.periodic`."""

import os

from controlplane.settings.base import HOME

# Django's checks would import every page into each worker.
os.environ["CELERY_SKIP_CHECKS"] = "1"

CELERY_BROKER_URL = "folder://localhost"
CELERY_BROKER_TRANSPORT = "controlplane.broker:Transport"
CELERY_BROKER_TRANSPORT_OPTIONS = {"folder": str(HOME / "broker"), "polling_interval": 0.2}
CELERY_BEAT_SCHEDULER = "celery.beat:Scheduler"
CELERY_TASK_DEFAULT_QUEUE = "control"
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_HIJACK_ROOT_LOGGER = False
CELERY_WORKER_REDIRECT_STDOUTS = False
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
