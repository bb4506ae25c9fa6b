from django.db import models

from workers.models.pool import Pool


class Price(models.Model):
    """The price of one pool's devices, or of a device type, from `starts_at` on."""

    pool = models.ForeignKey(Pool, models.PROTECT, null=True, blank=True, related_name="prices")
    device_type = models.CharField(max_length=100, blank=True)
    usd_per_device_hour = models.DecimalField(max_digits=14, decimal_places=6)
    starts_at = models.DateTimeField()
    # Not a price that anyone pays, as in the demo. Screens say so.
    is_example = models.BooleanField(default=False)

    class Meta:
        ordering = ["starts_at", "id"]
