"""Which target serves a pool."""

from typing import TYPE_CHECKING

from django.utils.module_loading import import_string

from tuning.targets.base import Target
from workers.models import Pool

if TYPE_CHECKING:
    from tuning.targets.attached import AttachedTarget

# By name, so that a process loads only the client libraries of the targets that it has.
_ATTACHED = {
    "triton": "tuning.targets.triton.TritonTarget",
    "kubernetes": "tuning.targets.kubernetes.KubernetesTarget",
    "ray-serve": "tuning.targets.ray_serve.RayServeTarget",
    "torchserve": "tuning.targets.torchserve.TorchServeTarget",
    "webhook": "tuning.targets.webhook.WebhookTarget",
    "by-hand": "tuning.targets.by_hand.ByHandTarget",
}
ATTACHED_KINDS = tuple(_ATTACHED)


def target_class(kind: str) -> "type[AttachedTarget]":
    return import_string(_ATTACHED[kind])


def target_of(pool: Pool) -> Target:
    if pool.is_managed:
        return import_string("tuning.targets.managed.ManagedTarget")(pool)
    return attached_target_of(pool)


def attached_target_of(pool: Pool) -> "AttachedTarget":
    return target_class(pool.target)(pool)
