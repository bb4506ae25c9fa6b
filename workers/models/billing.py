from django.db import models

from tenants.models import Tenant
from workers.models.pool import Pool


def _default_warn_at() -> list[float]:
    return [80]


class BillingSettings(models.Model):
    """What holds for the whole installation's costs. There is one row."""

    class Idle(models.TextChoices):
        APART = "apart"
        BY_COMPUTE = "by_compute"
        BY_REQUESTS = "by_requests"

    # What becomes of shared pools' idle cost.
    idle = models.CharField(max_length=15, choices=Idle, default=Idle.APART)
    monthly_cap_usd = models.DecimalField(max_digits=18, decimal_places=6, null=True)
    on_cap = models.CharField(max_length=10, choices=Tenant.OnCap, default=Tenant.OnCap.ALERT)
    # The shares of any cap, in percent, at which to warn.
    warn_at_percent = models.JSONField(default=_default_warn_at)
    # What a throttled tenant may still send.
    throttle_per_s = models.FloatField(default=1)

    @classmethod
    def current(cls) -> "BillingSettings":
        return cls.objects.filter(pk=1).first() or cls(pk=1)


class EngineerHours(models.Model):
    """Time spent on a tenant, a pool, both or neither. It counts in the full cost of its day."""

    day = models.DateField(db_index=True)
    tenant = models.ForeignKey(Tenant, models.PROTECT, null=True, related_name="+")
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, related_name="+")
    hours = models.DecimalField(max_digits=8, decimal_places=2)
    usd_per_hour = models.DecimalField(max_digits=12, decimal_places=6)
    note = models.CharField(max_length=500, blank=True)
    logged_by = models.CharField(max_length=200)

    class Meta:
        ordering = ["-day", "-id"]


class Penalty(models.Model):
    """A month's SLO penalties, laid on the days and pools of the misses that caused them."""

    day = models.DateField(db_index=True)
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="+")
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="+")
    nusd = models.BigIntegerField()
