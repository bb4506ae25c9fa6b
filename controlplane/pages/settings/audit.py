"""The audit log: every write, newest first."""

from django.db.models import Q
from django.http import HttpRequest, HttpResponse

from controlplane.pages.access import page
from controlplane.pages.layout import paged, searched, show
from controlplane.pages.settings.tabs import tabs
from tenants.access import Role
from tenants.models import AuditEntry


@page(Role.ADMIN)
def log(request: HttpRequest) -> HttpResponse:
    entries = AuditEntry.objects.all()
    if text := searched(request):
        entries = entries.filter(
            Q(actor__icontains=text) | Q(action__icontains=text) | Q(subject__icontains=text)
        )
    return show(request, "settings/audit", tabs(request) | {"rows": paged(request, entries)})
