from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from tenants.arithmetic.forecast import forecast
from tenants.arithmetic.periods import days_between

LONG_AGO = datetime(2024, 1, 1, tzinfo=UTC)


def test_weekends_are_forecast_from_weekends():
    days = days_between(date(2025, 3, 1), date(2025, 3, 28))
    daily = {day: 10 if day.weekday() >= 5 else 100 for day in days}
    friday = datetime(2025, 3, 28, tzinfo=UTC)
    found = forecast(daily, 1000, LONG_AGO, friday, UTC)
    assert [total for _, total in found.path] == [1100, 1110, 1120, 1220]
    assert found.reaches(1170) == datetime(2025, 3, 31, 12, tzinfo=UTC)
    assert (found.reaches(1000), found.reaches(1220)) == (friday, None)


def test_a_young_installation_runs_on_at_the_rate_that_it_has_seen():
    now = datetime(2025, 3, 30, 12, tzinfo=UTC)
    found = forecast({now.date(): 5}, 5, now - timedelta(hours=1), now, UTC)
    assert found.month_nusd == 5 + 36 * 5
    assert forecast({now.date(): 5}, 5, now - timedelta(seconds=59), now, UTC) is None


def test_a_day_that_loses_an_hour_costs_an_hour_less():
    paris = ZoneInfo("Europe/Paris")
    now = datetime(2025, 3, 29, 23, tzinfo=UTC)
    found = forecast({date(2025, 3, 29): 24}, 0, now - timedelta(days=1), now, paris)
    assert [total for _, total in found.path] == [23, 47]
