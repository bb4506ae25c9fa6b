from django.urls import path

from controlplane.pages.settings import audit, people, tabs, tuning

urlpatterns = [
    path("", tabs.first, name="settings"),
    path("people/", people.listing, name="people"),
    path("people/new/", people.new, name="person-new"),
    path("people/<int:number>/", people.edit, name="person-edit"),
    path("people/<int:number>/reset/", people.reset_password, name="person-reset"),
    path("tokens/", people.tokens, name="tokens"),
    path("tokens/new/", people.new_token, name="token-new"),
    path("tokens/<int:number>/revoke/", people.revoke_token, name="token-revoke"),
    path("tuning/", tuning.edit, name="tuning-settings"),
    path("audit/", audit.log, name="audit"),
]
