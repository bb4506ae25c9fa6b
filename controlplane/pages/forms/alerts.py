from django import forms

from controlplane.models import Alert, Destination
from controlplane.pages.forms.base import ActionForm
from controlplane.templatetags.figures import duration

_SILENCES_S = (3600, 4 * 3600, 86_400, 7 * 86_400)


class SilenceForm(ActionForm):
    sections = {"kind": "Which alerts"}

    reason = forms.CharField(help_text="For whoever is on call next.")
    duration_s = forms.TypedChoiceField(
        label="For", coerce=int, choices=[(s, duration(s)) for s in _SILENCES_S]
    )
    kind = forms.ChoiceField(choices=[("", "Every kind"), *Alert.Kind.choices], required=False)
    tenant = forms.CharField(required=False, empty_value=None, help_text="A slug. Empty for all.")
    pool = forms.CharField(required=False, empty_value=None, help_text="A slug. Empty for all.")


class DestinationForm(ActionForm):
    sections = {"min_severity": "What it is sent"}

    slug = forms.CharField(help_text="Such as on-call.")
    type = forms.ChoiceField(
        choices=Destination.Type.choices,
        help_text="Apprise reaches Slack, e-mail, PagerDuty and more.",
    )
    secret = forms.CharField(
        label="Name of the secret",
        help_text="A BATCHWRIGHT_SECRET_* variable, or a file in the secrets folder. It holds the "
        "Apprise URL, or the webhook's signing key.",
    )
    url = forms.CharField(label="URL", required=False, help_text="For a webhook.")
    min_severity = forms.ChoiceField(label="Least severity", choices=Alert.Severity.choices)
    kinds = forms.MultipleChoiceField(
        choices=Alert.Kind.choices,
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="None ticked is every kind.",
    )
    enabled = forms.BooleanField(initial=True, required=False)
