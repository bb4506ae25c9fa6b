from tenants.models.audit import AuditEntry
from tenants.models.people import Token, User
from tenants.models.tenant import InferenceKey, Tenant

__all__ = ["AuditEntry", "InferenceKey", "Tenant", "Token", "User"]
