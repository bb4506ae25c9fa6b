"""Where state lives, and the parts that Django loads."""

from controlplane.home import kept_secret, open_home
from controlplane.settings.logins import LOGIN_APPS, LOGIN_MIDDLEWARE
from controlplane.settings.variables import names, setting

HOME = open_home()
SECRET_KEY = setting("SECRET_KEY", "", str) or kept_secret(HOME / "secret-key")
DEBUG = False
ALLOWED_HOSTS = setting("ALLOWED_HOSTS", ["localhost", "127.0.0.1", "[::1]"], names)

# What replicas and bulk jobs prove to a gateway.
LINK_SECRET = setting("LINK_SECRET", "", str) or kept_secret(HOME / "link-secret")

INSTALLED_APPS = [
    "controlplane",
    "tuning",
    "workers",
    "tenants",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_filters",
    "django_htmx",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    *LOGIN_APPS,
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "csp.middleware.CSPMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    *LOGIN_MIDDLEWARE,
]
ROOT_URLCONF = "controlplane.urls"
USE_TZ = True
USE_I18N = False
TIME_ZONE = "UTC"

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        # A 4xx is the caller's business, and a queue of pages is not a fault.
        "django.request": {"level": "ERROR"},
        "waitress": {"level": "WARNING"},
        "celery": {"level": "WARNING"},
        "waitress.queue": {"level": "ERROR"},
        **{name: {"level": "INFO"} for name in ("controlplane", "tuning", "workers", "tenants")},
    },
}
