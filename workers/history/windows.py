"""The two measures that windows give as they are: tenants' traffic and pools' load."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from workers.history.measure import Key, Measure, Scope
from workers.history.tiers import Stretch
from workers.history.totals import UNATTRIBUTED, WHOLE_POOL, Load, Traffic
from workers.models import LoadRollup, PoolWindow, TenantWindow, TrafficRollup

_DERIVED = ("observed_s", "replica_s", "queued_ms", "replicas_max")


def _traffic(scope: Scope, stretches: Sequence[Stretch]) -> Iterator[tuple[Key, Traffic]]:
    names = [name for name in Traffic.sums() if name != "counted"]
    names += Traffic.SKETCHES if scope.sketches else ()
    rows = scope.windows(TenantWindow.objects.all(), stretches)
    head = ("pool", "tenant", "start", "is_timed")
    for pool, tenant, start, is_timed, *values in rows.values_list(*head, *names):
        traffic = Traffic(**dict(zip(names, values, strict=True)))
        if not is_timed:
            traffic.on_time = 0
        else:
            traffic.counted = traffic.answered + traffic.failed + traffic.shed + traffic.queue_full
        yield Key(pool, tenant or UNATTRIBUTED, int(start.timestamp())), traffic


def _load(scope: Scope, stretches: Sequence[Stretch]) -> Iterator[tuple[Key, Load]]:
    copied = [name for name in Load().columns() if name not in _DERIVED]
    sources = defaultdict(list)
    for window in scope.windows(PoolWindow.objects.all(), stretches):
        sources[Key(window.pool_id, WHOLE_POOL, int(window.start.timestamp()))].append(window)
    for key, windows in sources.items():
        load = Load.of(*(Load(**{name: getattr(w, name) for name in copied}) for w in windows))
        # A gateway that restarts within a window writes it twice over, but time passed once.
        load.observed_s = max(window.span_s for window in windows)
        load.replicas_max = max(window.replicas for window in windows)
        load.replica_s = load.replicas_max * load.observed_s
        depth = sum(window.queue_depth_mean for window in windows) / len(windows)
        load.queued_ms = round(1000 * depth * load.observed_s)
        yield key, load


TRAFFIC = Measure(Traffic, TrafficRollup, _traffic, summed_by_pool=True)
LOAD = Measure(Load, LoadRollup, _load)
