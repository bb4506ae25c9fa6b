from typing import Any

from django import forms

from controlplane.pages.forms.base import ActionForm, ExpiryField, choices
from tenants.actions import tenant_fields
from tenants.models import Tenant
from workers.models import TenantClass


class TenantForm(ActionForm):
    sections = {"latency_ms": "SLO", "monthly_cap_usd": "Cost cap", "weight": "Share of a pool"}

    slug = forms.CharField(help_text="Part of its address at the gateway, such as acme-eu.")
    name = forms.CharField(required=False, help_text="Shown on screens and statements.")
    latency_ms = forms.FloatField(
        label="Latency (ms)", required=False, help_text="From arrival to response."
    )
    percentile = forms.FloatField(
        initial=99, help_text="The percentage of requests that must be this fast."
    )
    slo_class = forms.ChoiceField(
        label="Or copy a class", required=False, help_text="Its SLOs replace this tenant's."
    )
    monthly_cap_usd = forms.DecimalField(
        label="Monthly cap (USD)", required=False, help_text="Empty for no cap."
    )
    on_cap = forms.ChoiceField(label="At the cap", choices=choices(Tenant.OnCap.values))
    weight = forms.FloatField(
        initial=1, help_text="Its share of device time under the weighted policy."
    )
    rate_limit_per_s = forms.FloatField(
        label="Rate limit (requests/s)", required=False, help_text="Empty for no limit."
    )

    def __init__(self, data: Any, tenant: Tenant | None) -> None:
        known = tenant_fields(tenant) if tenant else {"slo": {}}
        super().__init__(data, initial=known | known["slo"])
        self.fields["slug"].disabled = tenant is not None
        if classes := TenantClass.objects.values_list("slug", flat=True):
            self.fields["slo_class"].choices = [("", "None"), *choices(classes)]  # type: ignore[attr-defined]
        else:
            del self.fields["slo_class"]
            self.fields["latency_ms"].required = True

    def declared(self) -> dict[str, Any]:
        own = self.take("slug", "name", "weight", "rate_limit_per_s", "monthly_cap_usd", "on_cap")
        if slug := self.cleaned_data.get("slo_class"):
            return own | {"class": slug}
        return own | {"slo": self.take("latency_ms", "percentile")}


class KeyForm(ActionForm):
    name = forms.CharField(required=False, help_text="What will use it.")
    expires_at = ExpiryField()
