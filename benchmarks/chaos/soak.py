"""Half an hour of load, with the tuner at work and the API being read."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import psutil

from benchmarks.chaos.report import Claim, Row, counted, none_lost
from benchmarks.chaos.site import POOL, Site

_MINUTES = 30
_LOOK_EVERY_S = 10
# By then the tuner's replays have reached their full length.
_EARLY, _LATE = range(10, 15), range(25, 30)
_MOST_GROWTH = 0.05
_MOST_MORE_FILES = 2


def soak(site: Site) -> Iterator[Row]:
    seen: dict[psutil.Process, list[tuple[int, float, int]]] = defaultdict(list)
    names = {
        process: " ".join([role, *process.cmdline()[3:5]] if process in own else [role, "replica"])
        for role in site.fleet.roles
        for own, replicas in [site.fleet.family(role)]
        for process in (*own, *replicas)
    }
    opening, began_s = site.usage(), time.monotonic()
    with site.client.load():
        while (minute := int(time.monotonic() - began_s) // 60) < _MINUTES:
            for route in ("costs/", "changes/", f"pools/{POOL}/", f"pools/{POOL}/windows/"):
                site.fleet.get(route)
            for process in names:
                seen[process].append((minute, process.memory_info().rss / 2**20, process.num_fds()))
            time.sleep(_LOOK_EVERY_S)
    growth, files = {}, {}
    for process, looks in seen.items():
        (early_mib, early_files), (late_mib, late_files) = (
            map(median, zip(*(look[1:] for look in looks if look[0] in minutes), strict=True))
            for minutes in (_EARLY, _LATE)
        )
        growth[process], files[process] = late_mib / early_mib - 1, late_files - early_files
        figures = f"{early_mib:.1f} to {late_mib:.1f} MiB, {early_files:g} to {late_files:g} files"
        print(f"{names[process]}: {figures}", file=sys.stderr)
    most_growth, most_files = max(growth.values()), max(files.values())
    claims = [
        none_lost(site.client),
        counted(site.usage_since(opening), site.client),
        Claim(
            most_growth <= _MOST_GROWTH,
            f"of {len(names)} processes, the most that one's memory grew is {most_growth:.1%}",
        ),
        Claim(most_files <= _MOST_MORE_FILES, f"and its descriptors by {most_files:g}"),
    ]
    yield Row(f"{_MINUTES} minutes of load", "Flat memory and file descriptors", claims)
