"""All changes: can I trust the tuner?"""

from collections.abc import Mapping
from statistics import median
from typing import Any

from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse

from controlplane.pages.access import page
from controlplane.pages.comparison import compared
from controlplane.pages.layout import ROWS_PER_PAGE, Answer, counted, listed, paged, searched, show
from controlplane.templatetags.figures import share, words
from tenants.access import Role
from tuning.models import Change
from tuning.states import State

_VERDICTS = (State.KEPT, State.INCONCLUSIVE, State.ROLLED_BACK, State.FAILED)


def waiting_proposals() -> QuerySet[Change]:
    """Oldest first, without the figures, which can be large."""
    proposals = Change.objects.filter(state=State.PROPOSED, pool__archived_at=None)
    return (
        proposals.select_related("pool")
        .only("summary", "proposed_by", "proposed_at", "pool__slug")
        .order_by("id")
    )


@page(Role.VIEWER)
def listing(request: HttpRequest) -> HttpResponse:
    changes, waiting = Change.objects.all(), waiting_proposals()
    if pool := searched(request, "pool"):
        changes, waiting = changes.filter(pool__slug=pool), waiting.filter(pool__slug=pool)
    counts = dict(changes.values_list("state").annotate(Count("pk")).order_by())
    past = (
        changes.exclude(state=State.PROPOSED).select_related("pool").defer("evidence", "replayed")
    )
    rows = paged(request, past)
    history = [_headline_figures(change) for change in rows]
    context = {
        "answer": _answer(counts, history),
        "pool_slug": pool,
        "waiting": waiting[:ROWS_PER_PAGE],
        "rows": rows,
        "history": history,
        "refresh_s": 5,
    }
    return show(request, "changes", context)


def _headline_figures(change: Change) -> dict[str, Any]:
    """The change, and the tenant that it matters most to."""
    rows = compared(
        {"before": change.before, "predicted": change.predicted, "measured": change.measured}
    )
    row = max(rows, key=lambda one: one.strain, default=None)
    predicted, measured = (row and row.cells[name].p99_ms for name in ("predicted", "measured"))
    error = abs(predicted / measured - 1) if predicted and measured else None
    return {
        "change": change,
        "row": row,
        "error": error,
    }


def _answer(counts: Mapping[str, int], history: list[dict[str, Any]]) -> Answer:
    judged = {state: counts[state] for state in _VERDICTS if state in counts}
    if not judged:
        return Answer(
            "quiet",
            "No change has had its verdict yet.",
            "Each will be listed here, with predicted beside measured.",
        )
    outcomes = listed((f"{count:,} {words(state)}" for state, count in judged.items()), most=4)
    errors = [row["error"] for row in history if row["error"] is not None]
    detail = ""
    if errors:
        detail = (
            f"Over {counted(len(errors), 'change')} below, the predicted p99 was off by "
            f"{share(median(errors))} at the median."
        )
    tone = "good" if 2 * judged.get(State.KEPT, 0) > sum(judged.values()) else "warn"
    return Answer(tone, f"{counted(sum(judged.values()), 'change')} tried: {outcomes}.", detail)
