"""The periodic work behind history and costs.

It goes by the database's clock, so that a host whose own is far ahead cannot expire history early.
"""

from workers.billing.penalties import refresh_penalties
from workers.billing.standings import are_due, refresh_standings
from workers.fleet.vitals import database_now
from workers.history.expiry import expire, follow_time_zone
from workers.history.rolling import roll_up
from workers.periodic import periodic


@periodic(10, "work")
def roll_history() -> None:
    if roll_up(database_now(), for_s=8):
        follow_time_zone()


@periodic(10, "work")
def update_standings() -> None:
    if are_due(now := database_now()):
        refresh_standings(now)


@periodic(60, "work")
def update_penalties() -> None:
    refresh_penalties(database_now())


@periodic(900, "work")
def expire_history() -> None:
    expire(database_now())
