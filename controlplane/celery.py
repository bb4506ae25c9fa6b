"""The Celery app. Its tasks are in each package's `tasks.py`."""

from celery import Celery

app = Celery("batchwright")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
app.autodiscover_tasks()
