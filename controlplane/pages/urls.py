from django.http import HttpRequest, JsonResponse
from django.urls import include, path

from controlplane.pages import (
    advice,
    alerts,
    change,
    change_buttons,
    changes,
    costs,
    overview,
    pool,
    pool_edits,
    pools,
    slo_edits,
    statements,
    tenant,
    tenant_edits,
    what_if,
)


def healthz(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})


_OF_TENANT = {"find": slo_edits.of_tenant}

# A form that creates lies outside `tenants/` and `pools/`, where "new" could be a slug.
urlpatterns = [
    path("", include("controlplane.logins.urls")),
    path("", include("controlplane.pages.attach_urls")),
    path("healthz", healthz, name="healthz"),
    path("", overview.overview, name="overview"),
    path("new/tenant/", tenant_edits.new, name="tenant-new"),
    path("tenants/<slug:slug>/", tenant.detail, name="tenant"),
    path("tenants/<slug:slug>/edit/", tenant_edits.edit, name="tenant-edit"),
    path("tenants/<slug:slug>/archive/", tenant_edits.archive, name="tenant-archive"),
    path("tenants/<slug:slug>/restore/", tenant_edits.restore, name="tenant-restore"),
    path("tenants/<slug:slug>/keys/new/", tenant_edits.new_key, name="key-new"),
    path(
        "tenants/<slug:slug>/keys/<int:number>/revoke/", tenant_edits.revoke_key, name="key-revoke"
    ),
    path("tenants/<slug:slug>/slos/", slo_edits.edit, _OF_TENANT, name="tenant-slo"),
    path("tenants/<slug:slug>/slos/<slug:name>/", slo_edits.edit, _OF_TENANT, name="tenant-slo"),
    path(
        "tenants/<slug:slug>/slos/<slug:name>/end/",
        slo_edits.end,
        _OF_TENANT,
        name="tenant-slo-end",
    ),
    path("tenants/<slug:slug>/statement/", statements.statement, name="statement"),
    path("tenants/<slug:slug>/statement.csv", statements.statement_csv, name="statement-csv"),
    path("new/pool/", pool_edits.new, name="pool-new"),
    path("pools/", pools.listing, name="pools"),
    path("pools/<slug:slug>/", pool.detail, name="pool"),
    path("pools/<slug:slug>/edit/", pool_edits.edit, name="pool-edit"),
    path("pools/<slug:slug>/archive/", pool_edits.archive, name="pool-archive"),
    path("pools/<slug:slug>/restore/", pool_edits.restore, name="pool-restore"),
    path("pools/<slug:slug>/propose/", pool_edits.propose, name="pool-propose"),
    path("pools/<slug:slug>/pause/", pool_edits.pause, name="pool-pause"),
    path("pools/<slug:slug>/what-if/", what_if.ask, name="what-if-new"),
    path("pools/<slug:slug>/what-if/<int:number>/", what_if.detail, name="what-if"),
    path("advice/", advice.first, name="advice"),
    path("advice/<slug:slug>/", advice.detail, name="advice"),
    path("advice/<slug:slug>/ask/", advice.ask, name="advice-ask"),
    path("pause/", pool_edits.pause, name="pause-all"),
    path("changes/", changes.listing, name="changes"),
    path("changes/<int:number>/", change.detail, name="change"),
    path("changes/<int:number>/approve/", change_buttons.approve, name="change-approve"),
    path("changes/<int:number>/reject/", change_buttons.reject, name="change-reject"),
    path("changes/<int:number>/revert/", change_buttons.revert, name="change-revert"),
    path("changes/<int:number>/confirm/", change_buttons.confirm, name="change-confirm"),
    path("changes/<int:number>/withdraw/", change_buttons.withdraw, name="change-withdraw"),
    path("costs/", costs.overview, name="costs"),
    path("costs.csv", statements.costs_csv, name="costs-csv"),
    path("alerts/", alerts.listing, name="alerts"),
    path("alerts/silences/", alerts.silence, name="silence"),
    path("alerts/silences/<int:number>/end/", alerts.end_silence, name="silence-end"),
    path("settings/", include("controlplane.pages.settings.urls")),
]
