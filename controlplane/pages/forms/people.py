from typing import Any

from django import forms

from controlplane.pages.forms.base import ActionForm, ExpiryField, choices
from tenants.access import Actor, Role


class PersonForm(ActionForm):
    username = forms.CharField()
    role = forms.ChoiceField(
        choices=choices(Role),
        initial=Role.VIEWER,
        help_text="A viewer reads. An operator also proposes, approves and reverts. An admin "
        "also edits. The tenant role sees one tenant and nothing else.",
    )
    tenant = forms.CharField(
        required=False, empty_value=None, help_text="For the tenant role: its slug."
    )


class PersonEditForm(PersonForm):
    username = forms.CharField(disabled=True)
    is_active = forms.BooleanField(
        label="May log in", required=False, help_text="Turning this off also revokes their tokens."
    )


class TokenForm(ActionForm):
    name = forms.CharField(required=False, help_text="What will use it.")
    role = forms.ChoiceField()
    expires_at = ExpiryField()

    def __init__(self, data: Any, by: Actor) -> None:
        super().__init__(data, initial={"role": Role.VIEWER})
        own = [role for role in Role if by.may(role)]
        # Only a login with the tenant role has a tenant for such a token to read.
        roles = own[1:] or own
        self.fields["role"].choices = choices(roles)  # type: ignore[attr-defined]
