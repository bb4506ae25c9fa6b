from typing import Any

from controlplane.celery import app
from controlplane.management import base
from controlplane.processes.children import end_with_parent
from workers.periodic import SCHEDULE


class Command(base.Command):
    help = "Run only Celery beat, which sends the periodic tasks."

    def handle(self, **options: Any) -> None:
        end_with_parent()
        app.loader.import_default_modules()
        app.conf.beat_schedule = SCHEDULE
        app.Beat(quiet=True).run()
