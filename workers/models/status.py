from django.db import models

from workers.models.pool import Pool


class PoolStatus(models.Model):
    """What the gateway last said of a pool. Only the gateway writes it, about once a second."""

    pool = models.OneToOneField(Pool, models.CASCADE, primary_key=True, related_name="status")
    reported_at = models.DateTimeField()  # By the database's clock.
    live_revision = models.PositiveIntegerField()
    # When the backlog from before this revision had been answered.
    settled_at = models.DateTimeField(null=True, blank=True)
    wanted_replicas = models.PositiveIntegerField()
    ready_replicas = models.PositiveIntegerField()
    queue_depth = models.PositiveIntegerField()
    # Set while running out of memory holds batches below `max_batch`.
    usable_batch = models.PositiveIntegerField(null=True, blank=True)
    # The load asks for more replicas than a cost cap allows.
    held_by_cost_cap = models.BooleanField(default=False)


class ArrivalChunk(models.Model):
    """Some consecutive arrivals at a pool, packed. `workers.arrivals` reads and writes them."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="+")
    start = models.DateTimeField()
    end = models.DateTimeField()
    source = models.CharField(max_length=32)
    count = models.PositiveIntegerField()
    packed = models.BinaryField()
    packed_bytes = models.PositiveIntegerField(default=0)
    # The arrivals just before these were dropped to save space, so the pool was not idle then.
    follows_gap = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["pool", "start", "source"], name="one_arrival_chunk")
        ]
