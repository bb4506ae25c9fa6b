"""The changes that time charts mark."""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import Q
from django.urls import reverse

from controlplane.charts.timeline import Mark
from tuning.models import Change
from workers.models import Pool

_MOST_MARKS = 20


def marks_of(start: datetime, end: datetime, pools: Iterable[Pool] | None = None) -> list[Mark]:
    """When the newest changes were applied and rolled back. None is every pool."""
    changes = Change.objects.filter(
        Q(applied_at__range=(start, end)) | Q(rolled_back_at__range=(start, end))
    )
    if pools is not None:
        changes = changes.filter(pool__in=pools)
    rows = changes.values_list("pk", "summary", "applied_at", "rolled_back_at")[:_MOST_MARKS]
    return [
        Mark(at, label, f"{verb}: {summary.partition(':')[0]}", reverse("change", args=[number]))
        for number, summary, applied_at, rolled_back_at in rows
        for at, label, verb in (
            (applied_at, f"#{number}", "Applied"),
            (rolled_back_at, f"#{number} back", "Rolled back"),
        )
        if at and start <= at <= end
    ]
