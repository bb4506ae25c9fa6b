from typing import Any

from django.db import models
from django.db.models.signals import m2m_changed
from django.dispatch import receiver
from django.utils import timezone

from tenants.models import Tenant
from workers.models.pool import Pool
from workers.models.replica import Hold


class SoleTenant(models.Model):
    """Who pays for a pool's idle time from `starts_at` on: its only tenant, or None if shared.

    A pool's first row also holds for all earlier time.
    """

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="+")
    tenant = models.ForeignKey(Tenant, models.PROTECT, null=True, related_name="+")
    starts_at = models.DateTimeField()

    class Meta:
        ordering = ["starts_at", "id"]

    @classmethod
    def note(cls, pool: Pool) -> None:
        members = list(pool.tenants.values_list("pk", flat=True)[:2])
        sole = members[0] if len(members) == 1 else None
        earlier = cls.objects.filter(pool=pool)
        last = earlier.last()
        if last and last.tenant_id == sole:
            return
        if not Hold.objects.filter(pool=pool).exists():
            earlier.delete()
        cls.objects.create(pool=pool, tenant_id=sole, starts_at=timezone.now())


# A signal, so that no way of editing a pool's tenants can move past idle time to another tenant.
@receiver(m2m_changed, sender=Pool.tenants.through)
def _tenants_changed(instance: Pool | Tenant, action: str, pk_set: Any, **_: Any) -> None:
    if not action.startswith("post_"):
        return
    if isinstance(instance, Pool):
        SoleTenant.note(instance)
        return
    # Clearing a tenant's pools does not say which they were.
    for pool in Pool.objects.all() if pk_set is None else Pool.objects.filter(pk__in=pk_set):
        SoleTenant.note(pool)
