from tests.controlplane.pages.installation import site  # noqa: F401
