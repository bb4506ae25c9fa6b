"""A measure is one kind of total: where its roll-ups lie, and how windows give it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from django.db.models import Q, QuerySet

from workers.history.tiers import Stretch, moment
from workers.history.totals import UNATTRIBUTED, WHOLE_POOL, Totals
from workers.models import Rollup

T = TypeVar("T", bound=Totals)


class Key(NamedTuple):
    pool_id: int
    tenant_key: int
    start_s: int
    name: str = ""


@dataclass(frozen=True)
class Scope:
    """What to read. None is every pool, and every tenant with UNATTRIBUTED."""

    pools: Collection[int] | None = None
    # Tenants' ids, UNATTRIBUTED, or WHOLE_POOL for the sum over all of them.
    tenants: Collection[int] | None = None
    sketches: bool = False
    # Only windows that the roll-ups do not hold yet.
    unrolled: bool = False

    def has(self, tenant_key: int) -> bool:
        return tenant_key != WHOLE_POOL if self.tenants is None else tenant_key in self.tenants

    def windows(self, rows: QuerySet[Any], stretches: Sequence[Stretch]) -> QuerySet[Any]:
        """Those of `rows` in this scope that start in one of the stretches."""
        tenants = Q()
        if self.tenants is not None and WHOLE_POOL not in self.tenants:
            tenants = Q(tenant__in=self.tenants)
            if UNATTRIBUTED in self.tenants:
                tenants |= Q(tenant=None)
        # The tenants are repeated in each term so that SQLite picks their index for each.
        terms = [Q(start__gte=moment(a), start__lt=moment(b)) & tenants for a, b in stretches]
        rows = rows.filter(any_of(terms))
        if self.pools is not None:
            rows = rows.filter(pool__in=self.pools)
        return rows.filter(rolled_at=None) if self.unrolled else rows


@dataclass(frozen=True)
class Measure(Generic[T]):
    totals: type[T]
    rollup: type[Rollup]
    from_windows: Callable[[Scope, Sequence[Stretch]], Iterable[tuple[Key, T]]]
    # Whether a WHOLE_POOL row is kept beside the tenants' rows, as their sum.
    summed_by_pool: bool = False


def any_of(terms: Sequence[Q]) -> Q:
    return Q(*terms, _connector=Q.OR) if terms else Q(pk__in=[])
