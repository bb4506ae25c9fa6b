from typing import Any

from django import forms

from controlplane.pages.forms.base import ActionForm
from workers.models import MAIN_SLO


class SloForm(ActionForm):
    """One entry of `slos`. The main SLO has only its penalty clause here."""

    sections = {"penalty_usd": "Penalty clause"}

    name = forms.CharField(help_text="Such as availability or p50.")
    percent = forms.FloatField(initial=99.9, help_text="Of requests that must be answered.")
    latency_ms = forms.FloatField(
        label="Within (ms)", required=False, help_text="Empty for an availability SLO."
    )
    pool = forms.CharField(
        required=False, empty_value=None, help_text="A slug. Empty for all of the tenant's pools."
    )
    penalty_usd = forms.DecimalField(label="For a missed month (USD)", required=False)
    penalty_usd_per_miss = forms.DecimalField(
        label="For each miss past the budget (USD)", required=False
    )

    def __init__(self, data: Any, slo: dict[str, Any] | None) -> None:
        super().__init__(data, initial=slo)
        self.fields["name"].disabled = slo is not None
        if slo and slo["name"] == MAIN_SLO:
            for name in ("percent", "latency_ms", "pool"):
                del self.fields[name]

    def declared(self) -> dict[str, Any]:
        return {name: value for name, value in self.cleaned_data.items() if value is not None}


class ClassForm(ActionForm):
    sections = {"latency_ms": "Main SLO"}

    slug = forms.CharField(help_text="Such as gold.")
    latency_ms = forms.FloatField(label="Latency (ms)")
    percentile = forms.FloatField(initial=99)
