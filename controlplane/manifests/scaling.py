"""A pool's HPA, and the worker's leave to keep it in step with the pool's knobs."""

from controlplane.manifests.plan import Document, Plan
from tuning.targets import hpa
from tuning.targets.kubernetes_api import HPAS

_RBAC = "rbac.authorization.k8s.io"


def autoscaler(plan: Plan) -> Document:
    spec = hpa.of_knobs(plan.slug, plan.knobs)
    return plan.head("autoscaling/v2", "HorizontalPodAutoscaler") | {"spec": spec}


def access(plan: Plan) -> list[Document]:
    rule = {
        "apiGroups": ["autoscaling"],
        "resources": [HPAS],
        "resourceNames": [plan.name],
        "verbs": ["get", "patch"],
    }
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": plan.name},
        "subjects": [
            {"kind": "ServiceAccount", "name": "batchwright-worker", "namespace": plan.namespace}
        ],
    }
    return [
        plan.head(f"{_RBAC}/v1", "Role") | {"rules": [rule]},
        plan.head(f"{_RBAC}/v1", "RoleBinding") | binding,
    ]
