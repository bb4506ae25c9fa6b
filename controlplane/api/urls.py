from django.urls import path, re_path
from rest_framework.routers import SimpleRouter

from controlplane.api import changes, declared, errors, people, pools, reference, tenants

app_name = "api"

router = SimpleRouter()
router.register("tenants", tenants.TenantRoutes, "tenant")
router.register("keys", tenants.KeyRoutes, "key")
router.register("pools", pools.PoolRoutes, "pool")
router.register("changes", changes.ChangeRoutes, "change")
router.register("users", people.UserRoutes, "user")
router.register("tokens", people.TokenRoutes, "token")
router.register("audit", people.AuditRoutes, "audit-entry")
router.register("", declared.DeclaredRoutes, "declared")

urlpatterns = [
    *router.urls,
    path("schema/", reference.schema, name="schema"),
    path("docs/", reference.page, name="docs"),
    re_path("", errors.no_route, name="no-route"),
]
