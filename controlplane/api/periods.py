"""The `from` and `to` of a query."""

from typing import Any

from controlplane.api.fields import FromTo, Moment
from tenants.errors import Invalid


class PeriodQuery(FromTo):
    from_ = Moment(required=False, help_text="Inclusive. A date is its midnight.")
    to = Moment(required=False, help_text="Exclusive.")

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        if {"from", "to"} <= given.keys() and given["from"] > given["to"]:
            raise Invalid("from is later than to.", "from")
        return given
