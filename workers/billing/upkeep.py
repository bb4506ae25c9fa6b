"""The periodic work behind history and costs."""

from django.utils import timezone

from workers.billing.penalties import refresh_penalties
from workers.billing.standings import are_due, refresh_standings
from workers.history.expiry import expire, follow_time_zone
from workers.history.rolling import roll_up
from workers.periodic import periodic


@periodic(10, "work")
def roll_history() -> None:
    if roll_up(timezone.now(), for_s=8):
        follow_time_zone()


@periodic(10, "work")
def update_standings() -> None:
    if are_due(now := timezone.now()):
        refresh_standings(now)


@periodic(60, "work")
def update_penalties() -> None:
    refresh_penalties(timezone.now())


@periodic(900, "work")
def expire_history() -> None:
    expire(timezone.now())
