"""A pool as it is declared: what serves it, and how it is tuned."""

from collections.abc import Mapping
from typing import Any

from django.db import transaction

from controlplane.declared.edits import propose_edits, wanted_values
from tenants import fields as check
from tenants.access import Actor
from tuning.controls import configure, tuning_fields
from workers.actions import POOL_FIELDS, create_pool, pool_fields, update_pool
from workers.models import Pool

_FIELDS: dict[str, check.Check] = dict.fromkeys(POOL_FIELDS, lambda value: value) | {
    "tuning": check.mapping
}


def declared_pool(pool: Pool) -> dict[str, Any]:
    """The pool as the YAML and the API spell it."""
    return pool_fields(pool) | {"tuning": tuning_fields(pool)}


@transaction.atomic
def save_pool(pool: Pool | None, fields: Mapping[str, Any], *, by: Actor) -> Pool:
    """Create a pool, or edit one. Edits of its knobs and model become proposed changes."""
    saved = write_pool(pool, fields, by=by)
    if pool is not None:
        propose_edits(pool, wanted_values(pool, fields), by=by)
    return saved


def write_pool(
    pool: Pool | None, fields: Mapping[str, Any], *, by: Actor, check_later: bool = False
) -> Pool:
    """Write all that takes effect at once: for a pool that exists, not its knobs or model."""
    given = check.checked(fields, _FIELDS)
    tuning = given.pop("tuning", {})
    if pool is None:
        pool = create_pool(given, by=by, check_later=check_later)
    else:
        update_pool(pool, {k: v for k, v in given.items() if k not in ("knobs", "model")}, by=by)
    with check.within("tuning"):
        configure(pool, tuning, by=by)
    return pool
