from django.db import models
from django.utils import timezone

from tuning.models.change import Change


class Write(models.Model):
    """How far a change has got on an attached target, so that any worker can take it on from there.

    A change has one for applying, and one more if it is rolled back.
    """

    change = models.ForeignKey(Change, models.CASCADE, related_name="writes")
    state = models.CharField(max_length=15)
    by_hand = models.BooleanField()
    # The target's config from before anything was sent, without its secrets.
    saved = models.JSONField()
    was_serving = models.BooleanField()
    started_at = models.DateTimeField(default=timezone.now)
    # Once these are set, the value from before is being put back.
    failure = models.TextField(blank=True)
    failed_at = models.DateTimeField(null=True)
    # A call got no answer, so the target may yet act on it.
    unanswered = models.BooleanField(default=False)
    # The target has accepted the old value.
    sent_back = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["change", "state"], name="one_write_each_way")
        ]


class Lease(models.Model):
    """The right to talk to a target about a change. It lapses when its holder dies."""

    name = models.CharField(max_length=600, primary_key=True)
    holder = models.CharField(max_length=32, blank=True)
    until = models.DateTimeField(default=timezone.now)
