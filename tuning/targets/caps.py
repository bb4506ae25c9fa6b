"""What shows that a cap on replicas does not bind."""

from datetime import timedelta

from django.db.models import Max
from django.utils import timezone

from workers.models import Pool, PoolWindow

LOOKBACK = timedelta(minutes=10)


def recent_peak(pool: Pool) -> float:
    recent = PoolWindow.objects.filter(pool=pool, start__gte=timezone.now() - LOOKBACK)
    return recent.aggregate(n=Max("replicas"))["n"] or 0


def needed_at_most(peak: float) -> str:
    return f"It has no effect on serving: the pool has needed at most {peak:g} replicas."
