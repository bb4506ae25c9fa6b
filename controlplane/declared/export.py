"""Write the YAML that `apply` reads."""

import re
from typing import Any

import yaml

from controlplane.declared.pools import declared_pool
from tenants.access import Actor, Role
from tenants.actions import tenant_fields
from tenants.models import Tenant
from workers.models import Pool


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML would leave these texts bare, and they would come back as numbers or switches.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^([-+.\d][-+.\d_e]*|true|false|yes|no|on|off|null)$", re.IGNORECASE),
    None,
)


def export_text(*, by: Actor) -> str:
    """Every tenant and pool that is not archived, with its live knobs. It holds no secret."""
    by.require(Role.VIEWER)
    pools = Pool.objects.filter(archived_at=None).prefetch_related("tenants")
    declared = {
        "tenants": [tenant_fields(tenant) for tenant in Tenant.objects.filter(archived_at=None)],
        "pools": [declared_pool(pool) for pool in pools],
    }
    return yaml.dump(declared, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
