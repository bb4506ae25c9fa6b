from typing import Any

from django import forms

from controlplane.pages.forms.base import ActionForm, choices
from tenants.models import Tenant
from workers.billing.actions import billing_fields
from workers.models import BillingSettings

_IDLE = [
    (BillingSettings.Idle.APART, "Show it apart"),
    (BillingSettings.Idle.BY_COMPUTE, "Spread it by compute"),
    (BillingSettings.Idle.BY_REQUESTS, "Spread it by requests"),
]


class _PercentagesField(forms.CharField):
    def prepare_value(self, value: Any) -> Any:
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[float]:
        try:
            return [
                float(part.rstrip("%")) for part in super().clean(value).replace(",", " ").split()
            ]
        except ValueError:
            raise forms.ValidationError("Give percentages, such as 50, 80.") from None


class BillingForm(ActionForm):
    sections = {
        "monthly_cap_usd": "The whole installation's cap",
        "warn_at_percent": "Every cap",
        "idle": "Costs",
    }

    monthly_cap_usd = forms.DecimalField(
        label="Monthly cap (USD)", required=False, help_text="Empty for no cap."
    )
    on_cap = forms.ChoiceField(label="At the cap", choices=choices(Tenant.OnCap.values))
    warn_at_percent = _PercentagesField(
        label="Warn at (% of a cap)", required=False, help_text="Such as 50, 80."
    )
    throttle_per_s = forms.FloatField(
        label="Throttle to (requests/s)", help_text="What a throttled tenant may still send."
    )
    idle = forms.ChoiceField(label="Idle cost of shared pools", choices=_IDLE)
    usd_per_failed_request = forms.DecimalField(
        label="Price of a failed request (USD)",
        help_text="It counts in the full cost, from now on.",
    )

    def __init__(self, data: Any) -> None:
        super().__init__(data, initial=billing_fields())


class PriceForm(ActionForm):
    device_type = forms.CharField(help_text="As a replica reports it, such as NVIDIA L4.")
    usd_per_device_hour = forms.DecimalField(
        label="Price (USD per device-hour)", required=False, help_text="Empty ends the price."
    )
    starts_at = forms.DateTimeField(
        label="From",
        required=False,
        widget=forms.DateTimeInput({"type": "datetime-local"}),
        help_text="Empty is now. The past can be priced only where it had no price.",
    )


class HoursForm(ActionForm):
    day = forms.DateField(widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"))
    hours = forms.FloatField()
    usd_per_hour = forms.DecimalField(label="Rate (USD per hour)")
    tenant = forms.CharField(
        required=False, empty_value=None, help_text="A slug, if it was for one tenant."
    )
    pool = forms.CharField(
        required=False, empty_value=None, help_text="A slug, if it was for one pool."
    )
    note = forms.CharField(required=False)
