from typing import Any

from django.db import models
from django.db.models.signals import post_save
from django.dispatch import receiver

from tenants.models import Tenant


class Standing(models.Model):
    """A tenant's headline figures, worked out ahead so that lists can sort and page on them."""

    tenant = models.OneToOneField(Tenant, models.CASCADE, primary_key=True, related_name="standing")
    # None until it is first worked out. So is each figure for which there is no data.
    computed_at = models.DateTimeField(null=True)

    # Of the SLO with the least error budget left over 28 days. 1 is all of it; below 0, missed.
    slo_name = models.CharField(max_length=63, blank=True)
    slo_percent = models.FloatField(null=True)
    attainment_percent = models.FloatField(null=True)
    budget_left = models.FloatField(null=True)
    # The fastest that any of its SLOs has burned over the last hour. Above 1 it is being missed.
    burn_rate = models.FloatField(null=True)

    # This month.
    requests = models.BigIntegerField(default=0)
    spend_usd = models.DecimalField(max_digits=24, decimal_places=9, default=0)
    usd_per_1000 = models.DecimalField(max_digits=24, decimal_places=9, null=True)
    forecast_usd = models.DecimalField(max_digits=24, decimal_places=9, null=True)
    cap_used = models.FloatField(null=True)
    # When the forecast passes the cap, if it does this month.
    cap_reached_at = models.DateTimeField(null=True)
    estimated = models.BooleanField(default=False)


@receiver(post_save, sender=Tenant)
def _list_new_tenant(instance: Tenant, created: bool, raw: bool, **_: Any) -> None:
    if created and not raw:
        Standing.objects.create(tenant=instance)
