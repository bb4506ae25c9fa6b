"""All of a pool's objects, as the text that kubectl reads."""

import yaml

from controlplane.manifests import replicas, routes, scaling
from controlplane.manifests.plan import Document, Plan


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """kubectl takes more bare words than PyYAML does for a number or a switch: 1e3, 0o7, y."""
        is_doubtful = text[:1].isdigit() or text.lower() in ("y", "n")
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if is_doubtful else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def documents(plan: Plan) -> list[Document]:
    return [
        replicas.deployment(plan),
        scaling.autoscaler(plan),
        *scaling.access(plan),
        *routes.ingresses(plan),
    ]


def as_yaml(plan: Plan) -> str:
    return yaml.dump_all(documents(plan), Dumper=_Dumper, sort_keys=False)
