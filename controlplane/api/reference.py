"""The OpenAPI description, and the page that shows it."""

from django.contrib.auth.decorators import login_required
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView
from rest_framework.authentication import SessionAuthentication
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.renderers import JSONRenderer

from controlplane.api.access import HasRole, TokenAuthentication
from tenants.access import Role


class _SchemaView(SpectacularAPIView):
    reads = writes = Role.TENANT
    # A login is enough here alone, so that the page can fetch it.
    authentication_classes = [TokenAuthentication, SessionAuthentication]
    permission_classes = [HasRole]
    renderer_classes = [JSONRenderer]


schema = _SchemaView.as_view()
# The split view serves its script apart, because the site's policy allows none inline.
page = login_required(
    SpectacularSwaggerSplitView.as_view(
        url_name="api:schema",
        authentication_classes=[],
        content_negotiation_class=DefaultContentNegotiation,
    )
)
