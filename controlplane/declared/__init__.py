"""Tenants and pools as a YAML file declares them: `apply` reads one, and `export` writes one."""

from controlplane.declared.apply import Outcome, apply_text
from controlplane.declared.export import export_text
from controlplane.declared.pools import declared_pool, save_pool
from controlplane.declared.tenants import declared_tenants, save_tenant

__all__ = [
    "Outcome",
    "apply_text",
    "declared_pool",
    "declared_tenants",
    "export_text",
    "save_pool",
    "save_tenant",
]
