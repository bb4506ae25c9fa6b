from tenants.models.audit import AuditEntry
from tenants.models.people import Receipt, Token, User
from tenants.models.tenant import InferenceKey, Tenant

__all__ = ["AuditEntry", "InferenceKey", "Receipt", "Tenant", "Token", "User"]
