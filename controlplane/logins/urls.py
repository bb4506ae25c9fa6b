from django.conf import settings
from django.contrib.auth.views import LogoutView
from django.urls import URLPattern, path

from controlplane.logins import views

urlpatterns: list[URLPattern] = [
    path("login/", views.LoginView.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("password/", views.password, name="password"),
]

if settings.OIDC_ISSUER:
    from controlplane.logins import oidc

    urlpatterns += oidc.urlpatterns
