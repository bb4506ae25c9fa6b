from importlib import import_module

from django.apps import AppConfig


class ControlplaneConfig(AppConfig):
    name = "controlplane"

    def ready(self) -> None:
        import_module("controlplane.celery")  # So that any process can send a task.
