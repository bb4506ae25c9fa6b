from django.db import models

from tenants.models import Tenant
from workers.models.pool import Pool

WINDOW_S = 10


class Window(models.Model):
    """A stretch of time, aligned to its span. Writing one twice changes nothing."""

    pool = models.ForeignKey(Pool, models.PROTECT, related_name="+")
    start = models.DateTimeField()
    span_s = models.PositiveIntegerField(default=WINDOW_S)
    # One run of one writer. A gateway that restarts within a window adds a row, and loses none.
    source = models.CharField(max_length=32)
    estimated = models.BooleanField(default=False)
    partial = models.BooleanField(default=False)

    class Meta:
        abstract = True


class TenantWindow(Window):
    """One tenant in one pool. A request is counted once, in the window in which it ended."""

    # None is traffic of an attached pool that no metric attributes to a tenant.
    tenant = models.ForeignKey(Tenant, models.PROTECT, null=True, related_name="+")
    answered = models.PositiveBigIntegerField(default=0)
    on_time = models.PositiveBigIntegerField(default=0)
    # These three count against the SLO.
    failed = models.PositiveBigIntegerField(default=0)
    shed = models.PositiveBigIntegerField(default=0)
    queue_full = models.PositiveBigIntegerField(default=0)
    # The caller's own fault: bad input, over its rate limit or cost cap, or it hung up.
    refused = models.PositiveBigIntegerField(default=0)
    # Rows of bulk jobs. They are billed, and have no SLO.
    bulk_rows = models.PositiveBigIntegerField(default=0)
    device_us = models.PositiveBigIntegerField(default=0)
    # The part of `device_us` spent on batches that were run again.
    retry_us = models.PositiveBigIntegerField(default=0)
    # Sketches of answered requests' latency, and of the gaps between arrivals.
    latency_ms = models.JSONField(default=dict)
    gaps_ms = models.JSONField(default=dict)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["pool", "start", "span_s", "tenant", "source"], name="one_tenant_window"
            )
        ]
        indexes = [models.Index(fields=["tenant", "start"])]


class PoolWindow(Window):
    """The pool itself. Written with or without traffic, so a missing one is a gap."""

    batches = models.PositiveBigIntegerField(default=0)
    batched_requests = models.PositiveBigIntegerField(default=0)
    # The sum of `max_batch` over the batches: `batched_requests` over this is the fill.
    batch_slots = models.PositiveBigIntegerField(default=0)
    # Input size summed over requests, as sent and as padded.
    input_size = models.PositiveBigIntegerField(default=0)
    padded_size = models.PositiveBigIntegerField(default=0)
    # Time that replicas ran batches, what the stored profile predicts for the same batches, and
    # time that replicas were ready.
    busy_us = models.PositiveBigIntegerField(default=0)
    predicted_busy_us = models.PositiveBigIntegerField(default=0)
    ready_us = models.PositiveBigIntegerField(default=0)
    replicas = models.PositiveIntegerField(default=0)
    queue_depth_mean = models.FloatField(default=0)
    queue_depth_max = models.PositiveIntegerField(default=0)
    # A sketch of how long each batch's oldest request had waited when the batch left.
    formation_ms = models.JSONField(default=dict)
    memory_peak_mib = models.FloatField(null=True)
    memory_total_mib = models.FloatField(null=True)
    out_of_memory = models.PositiveIntegerField(default=0)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["pool", "start", "span_s", "source"], name="one_pool_window"
            )
        ]
