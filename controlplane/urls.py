from django.urls import include, path

from controlplane.metrics import metrics

urlpatterns = [
    path("metrics", metrics),
    path("api/v1/", include("controlplane.api.urls")),
    path("", include("controlplane.pages.urls")),
]
