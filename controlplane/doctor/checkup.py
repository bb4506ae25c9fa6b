"""Run every check."""

from collections.abc import Callable, Iterable

from django.db import Error

from controlplane.doctor import installation, links, machine, servers
from controlplane.doctor.report import Result, Symptom

Check = Callable[[], Iterable[Symptom]]

_STANDING_ALONE: dict[str, Check] = {
    "settings": machine.doubtful_settings,
    "home": machine.exposed_home,
    "disk": machine.full_disk,
    "database": servers.unusable_database,
    "broker": servers.unusable_broker,
    "dashboard": links.unreachable_dashboard,
}
_READING_THE_DATABASE: dict[str, Check] = {
    "clock": machine.wrong_clock,
    "tasks": installation.idle_tasks,
    "fleet": installation.fleet_troubles,
    "gateways": links.unreachable_gateways,
    "encryption": links.unencrypted_links,
    "many hosts": installation.made_for_one_host,
    "replicas": installation.failing_replicas,
    "prices": installation.unpriced_pools,
    "secrets": installation.missing_secrets,
    "attached pools": installation.unreadable_attachments,
    "admin": installation.no_admin,
}
CHECKS = _STANDING_ALONE | _READING_THE_DATABASE


def checkup() -> list[Result]:
    results = {name: _result(name) for name in _STANDING_ALONE}
    can_read = results["database"].outcome == "ok"
    rest = [_result(name) if can_read else Result(name, None) for name in _READING_THE_DATABASE]
    return [*results.values(), *rest]


def _result(name: str) -> Result:
    try:
        return Result(name, list(CHECKS[name]()))
    except Error:  # The database went away after it was checked.
        return Result(name, None)
