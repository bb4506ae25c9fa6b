from django.urls import path, re_path
from rest_framework.routers import SimpleRouter

from controlplane.api import (
    changes,
    costs,
    declared,
    errors,
    people,
    pools,
    profiles,
    reference,
    replicas,
    tenants,
    tuner,
    windows,
)

app_name = "api"

_ROUTES = [
    ("tenants", tenants.TenantRoutes),
    ("tenants", windows.TenantWindowRoutes),
    ("keys", tenants.KeyRoutes),
    ("pools", pools.PoolRoutes),
    ("pools", tuner.TunerRoutes),
    ("pools", replicas.ReplicaRoutes),
    ("pools", profiles.ProfileRoutes),
    ("pools", windows.PoolWindowRoutes),
    ("hosts", replicas.HostRoutes),
    ("", tuner.TuningSettingsRoutes),
    ("", costs.CostRoutes),
    ("changes", changes.ChangeRoutes),
    ("users", people.UserRoutes),
    ("tokens", people.TokenRoutes),
    ("audit", people.AuditRoutes),
    ("", declared.DeclaredRoutes),
]

router = SimpleRouter()
for prefix, routes in _ROUTES:
    router.register(prefix, routes, routes.__name__)

urlpatterns = [
    *router.urls,
    path("schema/", reference.schema, name="schema"),
    path("docs/", reference.page, name="docs"),
    re_path("", errors.no_route, name="no-route"),
]
