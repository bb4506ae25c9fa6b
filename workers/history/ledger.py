"""Load and store roll-ups as totals by key."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from workers.history.measure import Key, Measure, T
from workers.history.tiers import Tiers
from workers.history.totals import WHOLE_POOL


def stored(
    measure: Measure[T], span_s: int, start_s: int, end_s: int, pools: Collection[int] | None = None
) -> dict[Key, T]:
    rows = measure.rollup._default_manager.filter(
        span_s=span_s, start_s__gte=start_s, start_s__lt=end_s
    )
    if pools is not None:
        rows = rows.filter(pool__in=pools)
    names, width = list(measure.totals().columns()), len(Key._fields)
    return {
        Key(*row[:width]): measure.totals(**dict(zip(names, row[width:], strict=True)))
        for row in rows.values_list(*Key._fields, *names)
    }


def store(measure: Measure[T], span_s: int, rows: Mapping[Key, T]) -> None:
    models: list[Any] = [
        measure.rollup(span_s=span_s, **key._asdict(), **totals.columns())
        for key, totals in rows.items()
    ]
    measure.rollup._default_manager.bulk_create(
        models,
        batch_size=2000,
        update_conflicts=True,
        unique_fields=["span_s", "tenant_key", "start_s", "pool", "name"],
        update_fields=list(measure.totals().columns()),
    )


def add_to(measure: Measure[T], tiers: Tiers, span_s: int, amounts: Mapping[Key, T]) -> None:
    """Add each amount to the roll-up of this span that its time lies in."""
    sums = regrouped(measure, tiers, span_s, amounts.items())
    if not sums:
        return
    starts_s, pools = [key.start_s for key in sums], {key.pool_id for key in sums}
    for key, before in stored(measure, span_s, min(starts_s), max(starts_s) + 1, pools).items():
        if key in sums:
            sums[key].add(before)
    store(measure, span_s, sums)


def regrouped(
    measure: Measure[T], tiers: Tiers, span_s: int, rows: Iterable[tuple[Key, T]]
) -> dict[Key, T]:
    sums: dict[Key, T] = defaultdict(measure.totals)
    for key, totals in rows:
        sums[key._replace(start_s=tiers.floor(key.start_s, span_s))].add(totals)
    return dict(sums)


def with_whole_pools(measure: Measure[T], rows: Mapping[Key, T]) -> dict[Key, T]:
    wholes: dict[Key, T] = defaultdict(measure.totals)
    for key, totals in rows.items() if measure.summed_by_pool else ():
        wholes[key._replace(tenant_key=WHOLE_POOL)].add(totals)
    return {**rows, **wholes}
