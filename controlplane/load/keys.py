"""Inference keys that last only as long as the load that uses them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.utils import timezone

from tenants.access import CONSOLE
from tenants.actions import create_key, revoke_key
from tenants.models import Tenant

# How long the gateway may take to learn of a new key.
KEY_DELAY_S = 2


@contextmanager
def borrowed_keys(
    tenants: Iterable[Tenant], name: str, lifetime: timedelta
) -> Iterator[dict[str, str]]:
    """A secret for each tenant's slug. The keys expire by themselves if this process is killed."""
    expires_at = timezone.now() + lifetime
    made = {t.slug: create_key(t, by=CONSOLE, name=name, expires_at=expires_at) for t in tenants}
    try:
        yield {slug: secret for slug, (_, secret) in made.items()}
    finally:
        for key, _ in made.values():
            revoke_key(key, by=CONSOLE)
