"""Which target serves a pool."""

from django.utils.module_loading import import_string

from tuning.targets.base import Target
from workers.models import Pool

# By name, so that a process loads only the client libraries of the targets that it has.
_TARGETS = {"managed": "tuning.targets.managed.ManagedTarget"}


def target_of(pool: Pool) -> Target:
    return import_string(_TARGETS[pool.target])(pool)
