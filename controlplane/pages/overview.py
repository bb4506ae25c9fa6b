"""The first page: does anything need me?"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db.models import Count, Max, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.utils import timezone

from controlplane.charts.figure import Chart
from controlplane.charts.spend import stacked_chart
from controlplane.charts.timeline import Timeline
from controlplane.charts.traffic import strain_chart
from controlplane.pages.access import actor_of, page
from controlplane.pages.budget import budget_sentence, budget_tone
from controlplane.pages.changes import waiting_proposals
from controlplane.pages.freshness import estimate_note, price_note, stale_pools, staleness
from controlplane.pages.health import Health, health_of, worst_first
from controlplane.pages.layout import (
    TENANTS_PER_PAGE,
    Answer,
    counted,
    listed,
    paged,
    searched,
    show,
)
from controlplane.pages.marks import marks_of
from controlplane.pages.period import Period, period_of
from controlplane.pages.pool_traffic import TENANTS_CHARTED
from controlplane.templatetags.figures import age
from tenants.access import Role
from tenants.models import Tenant
from tenants.scopes import visible_tenants
from tuning.models import Change
from tuning.states import ACTIVE
from workers.billing.costs import cost_series
from workers.billing.outlook import Outlook, installation_outlook
from workers.history import tenant_series, tenant_totals
from workers.models import Pool

_STANDINGS_FRESH = timedelta(minutes=2)
_BURNING = Q(standing__burn_rate__gt=1)
_OVER_CAP = Q(standing__cap_used__gte=1) | Q(standing__cap_reached_at__isnull=False)


@page(Role.TENANT)
def overview(request: HttpRequest) -> HttpResponse:
    if not actor_of(request).may(Role.VIEWER):
        return redirect("tenant", get_object_or_404(visible_tenants(actor_of(request))).slug)
    period, pools = period_of(request), list(Pool.objects.filter(archived_at=None))
    in_use, stale = Tenant.objects.filter(archived_at=None), stale_pools(pools)
    counts = _counts(in_use)
    rows = paged(request, worst_first(_tenants_listed(request)), TENANTS_PER_PAGE)
    burning = worst_first(in_use.filter(_BURNING)).order_by("-standing__burn_rate")
    healths = health_of({*rows, *burning[:TENANTS_PER_PAGE]}, stale)
    missing = [tenant for tenant, health in healths.items() if health == Health.MISSING]
    unseen = counts["burning"] - sum(
        (t.standing.burn_rate or 0) > 1 for t in healths if not t.archived_at
    )
    outlook, waiting = installation_outlook(), waiting_proposals()
    counts |= {"missing": len(missing) + max(unseen, 0), "waiting": waiting.count()}
    context = {
        "answer": _answer(counts, healths, outlook, staleness(stale) or _lag(counts)),
        "period": period,
        "refresh_s": period.refresh_s,
        "counts": counts,
        "outlook": outlook,
        "budget_tone": budget_tone(outlook),
        "price_note": price_note(pools),
        "waiting": waiting[:5],
        "active": Change.objects.filter(state__in=ACTIVE).only("summary", "state")[:5],
        "rows": rows,
        "charts": _charts(in_use, period),
    }
    return show(request, "overview", context | _table(rows, healths, period))


def _counts(tenants: QuerySet[Tenant]) -> dict[str, Any]:
    return tenants.aggregate(
        tenants=Count("pk"),
        burning=Count("pk", filter=_BURNING),
        served=Count("standing__burn_rate"),
        over_cap=Count("pk", filter=_OVER_CAP),
        computed_at=Max("standing__computed_at"),
    )


def _tenants_listed(request: HttpRequest) -> QuerySet[Tenant]:
    """A search also finds archived tenants."""
    if text := searched(request):
        return Tenant.objects.filter(Q(slug__icontains=text) | Q(name__icontains=text))
    return Tenant.objects.filter(archived_at=None)


def _table(
    tenants: Sequence[Tenant], healths: dict[Tenant, Health], period: Period
) -> dict[str, Any]:
    totals, table = tenant_totals(period.start, period.end, tenants=tenants), []
    for tenant in tenants:
        traffic = totals.get(tenant.pk)
        latency_ms = traffic.latency.percentile(tenant.slo_percentile) if traffic else None
        of_slo = None if latency_ms is None else latency_ms / tenant.slo_latency_ms
        table.append(
            {
                "tenant": tenant,
                "health": healths[tenant].given(traffic),
                "traffic": traffic,
                "of_slo": of_slo,
            }
        )
    return {"table": table, "estimate_note": estimate_note(*totals.values())}


def _charts(tenants: QuerySet[Tenant], period: Period) -> list[Chart]:
    start, end, marks = period.start, period.end, marks_of(period.start, period.end)
    worst = list(worst_first(tenants)[:TENANTS_CHARTED])
    if not worst:
        return []
    dearest = list(tenants.order_by("-standing__spend_usd", "slug")[:TENANTS_CHARTED])
    traffic, spend = tenant_series(start, end, worst), cost_series(start, end, tenants=dearest)
    return [
        strain_chart(
            Timeline(start, end, traffic[worst[0].pk].times, marks),
            {t: traffic[t.pk] for t in worst},
        ),
        stacked_chart(Timeline(start, end, spend.total.times, marks), spend, dearest),
    ]


def _lag(counts: dict[str, Any]) -> str:
    at = counts["computed_at"]
    if at and timezone.now() - at > _STANDINGS_FRESH:
        return f"Error budgets and spend by tenant were last worked out {age(at)} ago."
    return ""


def _answer(
    counts: dict[str, Any], healths: dict[Tenant, Health], outlook: Outlook, stale: str
) -> Answer:
    """The most urgent matter is the headline, and the others follow it."""
    if not counts["tenants"]:
        return Answer(
            "quiet",
            "Nothing is set up yet.",
            "Batchwright needs a tenant, and a pool that serves it.",
        )
    missing, recovered = (
        sorted(t.name for t in healths if healths[t] == h)
        for h in (Health.MISSING, Health.RECOVERED)
    )
    budget, tone = budget_sentence(outlook), budget_tone(outlook)
    matters = [
        ("bad", _missing_sentence(missing, counts["missing"])),
        ("warn", stale),
        (tone, budget if tone != "good" else ""),
        (
            "info",
            counts["waiting"]
            and f"{counted(counts['waiting'], 'proposal waits', 'proposals wait')} for approval.",
        ),
        (
            "warn",
            counts["over_cap"]
            and f"The forecast passes the cap of {counted(counts['over_cap'], 'tenant')}.",
        ),
    ]
    is_served = counts["served"] or Health.HOLDING in healths.values()
    calm = (
        ("good", "No. Every tenant with traffic holds its SLO.")
        if is_served
        else ("quiet", "No SLO has had a request to judge in the last hour.")
    )
    (first_tone, headline), *rest = [matter for matter in matters if matter[1]] or [calm]
    details = [text for _, text in rest]
    if recovered:
        details.append(
            f"{listed(recovered)} missed the SLO within the last hour, but not in the last minute."
        )
    return Answer(first_tone, headline, " ".join([*details, budget if tone == "good" else ""]))


def _missing_sentence(names: list[str], count: int) -> str:
    if not count:
        return ""
    if count > 3 or count > len(names):
        among = f", among them {listed(names[:3])}" if names else ""
        many = counted(count, "tenant is missing its SLO", "tenants are missing their SLOs")
        return f"{many}{among}."
    return f"{listed(names)} {'is missing its SLO' if count == 1 else 'are missing their SLOs'}."
