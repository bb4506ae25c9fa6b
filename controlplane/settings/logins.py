"""How people log in."""

AUTH_USER_MODEL = "tenants.User"
LOGIN_URL = "/login/"
LOGIN_REDIRECT_URL = "/"
LOGIN_APPS: list[str] = []
LOGIN_MIDDLEWARE: list[str] = []
