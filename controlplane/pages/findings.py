"""A pool's stored findings, ready to show."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from django.utils import timezone

from controlplane.charts.plots import plot_chart
from controlplane.pages.marks import marks_of
from tenants.models import Tenant
from tuning.engine.plots import Plot
from workers.models import Pool


def with_charts(findings: Sequence[dict[str, Any]], pool: Pool) -> list[dict[str, Any]]:
    plots = [finding["plot"] for finding in findings]
    ids, now = tenant_ids_in(plots), timezone.now()
    firsts_s = [plot["x"][0] for plot in plots if plot["x_kind"] == "time" and plot["x"]]
    marks = marks_of(
        datetime.fromtimestamp(min(firsts_s, default=now.timestamp()), UTC), now, [pool]
    )
    return [
        finding | {"chart": plot_chart(f"finding-{finding['name']}", finding["plot"], ids, marks)}
        for finding in findings
    ]


def tenant_ids_in(plots: Iterable[Plot]) -> dict[str, int]:
    slugs = {curve["tenant"] for plot in plots for curve in plot["curves"]}
    return dict(Tenant.objects.filter(slug__in=slugs - {None}).values_list("slug", "pk"))
