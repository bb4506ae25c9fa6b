"""Templates, static files and what a browser may load."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # In a checkout `templates/` lies beside the package; in a wheel, inside it.
        "DIRS": [_PACKAGE.parent / "templates"] if (_PACKAGE.parent / "pyproject.toml").exists() else [],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
STATIC_URL = "/static/"
# Served from where they are installed, so nothing is collected or written into the package.
WHITENOISE_USE_FINDERS = True
