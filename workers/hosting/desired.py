"""What the database says that each pool should be running."""

from dataclasses import dataclass, field
from typing import Any

from django.db.models import F

from workers.models import Pool, StoredProfile
from workers.scheduling.knobs import Knobs


@dataclass(frozen=True)
class Desired:
    pool: Pool
    knobs: Knobs
    replicas: int
    model_version: str
    # By model version and device type: a replica that is rolling out still takes up its memory.
    profiles: dict[tuple[str, str], StoredProfile] = field(default_factory=dict)

    @property
    def has_examples(self) -> bool:
        model: dict[str, Any] = self.pool.model
        return model["runtime"] != "python" or model.get("example_input") is not None


def read_desired() -> dict[int, Desired]:
    """The managed pools that are not archived, by id."""
    pools = Pool.objects.filter(target="managed", archived_at=None)
    desired = {}
    for pool in pools.annotate(wanted=F("status__wanted_replicas")):
        knobs = pool.setting
        replicas = min(max(pool.wanted or 0, knobs.min_replicas), knobs.max_replicas)
        desired[pool.pk] = Desired(pool, knobs, replicas, pool.model_version)
    for stored in StoredProfile.objects.filter(pool__in=pools).defer("points"):
        if stored.pool_id in desired:
            desired[stored.pool_id].profiles[stored.model_version, stored.device_type] = stored
    return desired
