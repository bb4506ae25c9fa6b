from django.db import models
from django.utils import timezone

from workers.models import Pool


class Attachment(models.Model):
    """How an attached pool is read and changed. It names credentials, and holds none.

    The reader, the watcher and the target each write their own fields, so save with
    `update_fields`.
    """

    pool = models.OneToOneField(Pool, models.CASCADE, primary_key=True, related_name="attachment")
    source = models.JSONField()
    connection = models.JSONField(default=dict)
    # From the last connection test, each a `tuning.attaching.abilities.Ability`.
    abilities = models.JSONField(default=list)
    tested_at = models.DateTimeField(default=timezone.now)

    # The target's own: what it must remember between a write and its read-back or undoing.
    saved = models.JSONField(default=dict)

    # The watcher's. Drift is {knob: {"expected", "found", "seen_at"}}, until a person accepts it
    # or the knob is back at the expected value.
    drift = models.JSONField(default=dict)
    target_read_at = models.DateTimeField(null=True)
    target_error = models.TextField(blank=True)
    next_watch_at = models.DateTimeField(default=timezone.now)

    # The reader's. Windows are final from `read_from` up to `read_until`.
    read_from = models.DateTimeField()
    read_until = models.DateTimeField()
    source_read_at = models.DateTimeField(null=True)
    source_error = models.TextField(blank=True)
    source_warnings = models.JSONField(default=list)
    next_read_at = models.DateTimeField(default=timezone.now)
