"""The periodic work behind alerts."""

from django.utils import timezone

from controlplane.alerts.delivery import deliver
from controlplane.alerts.watching import watch
from workers.periodic import periodic


@periodic(15, "work")
def watch_alerts() -> None:
    watch(timezone.now())


@periodic(5, "work")
def deliver_alerts() -> None:
    deliver()
