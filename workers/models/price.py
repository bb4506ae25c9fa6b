from django.db import models

from workers.models.pool import Pool


class Price(models.Model):
    """The price of one pool's devices, or of a device type, from `starts_at` on."""

    pool = models.ForeignKey(Pool, models.PROTECT, null=True, blank=True, related_name="prices")
    device_type = models.CharField(max_length=100, blank=True)
    # None ends a price: the pool then pays its device type's, and a device type has none.
    usd_per_device_hour = models.DecimalField(max_digits=14, decimal_places=6, null=True)
    starts_at = models.DateTimeField()
    # Not a price that anyone pays, as in the demo. Screens say so.
    is_example = models.BooleanField(default=False)

    class Meta:
        ordering = ["starts_at", "id"]


class FailurePrice(models.Model):
    """What each failed request adds to the full cost, from `starts_at` on."""

    usd = models.DecimalField(max_digits=14, decimal_places=6)
    starts_at = models.DateTimeField()

    class Meta:
        ordering = ["starts_at", "id"]
