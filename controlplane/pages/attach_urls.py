from django.urls import path

from controlplane.pages import attach, attachment

_OF_POOL = "pools/<slug:slug>/attachment/"

urlpatterns = [
    path("attach/", attach.new, name="attach"),
    path(_OF_POOL, attachment.detail, name="attachment"),
    path(f"{_OF_POOL}edit/", attach.edit, name="attachment-edit"),
    path(f"{_OF_POOL}test/", attachment.retest, name="attachment-test"),
    path(f"{_OF_POOL}accept/", attachment.accept_drift, name="attachment-accept"),
    path(f"{_OF_POOL}read-again/", attachment.read_again, name="attachment-read-again"),
    path(f"{_OF_POOL}import/", attachment.import_files, name="attachment-import"),
]
