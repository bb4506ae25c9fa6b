"""The product's settings, on a home of their own. TEST_DATABASE=postgresql replaces SQLite."""

import atexit
import os
import shutil
import tempfile

for name in [name for name in os.environ if name.startswith("BATCHWRIGHT_")]:
    del os.environ[name]
os.environ["BATCHWRIGHT_HOME"] = _home = tempfile.mkdtemp(prefix="batchwright-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
if os.environ.get("TEST_DATABASE") == "postgresql":
    # conftest.py starts the server, and fills in its address.
    os.environ["BATCHWRIGHT_DATABASE_URL"] = "postgresql://127.0.0.1:1/batchwright"

from controlplane.settings import *  # noqa: E402, F403
from controlplane.settings import DATABASES, HOME  # noqa: E402

if not os.environ.pop("BATCHWRIGHT_DATABASE_URL", None):
    # A file, as in production, so that threads and live servers share it.
    DATABASES["default"]["TEST"] = {"NAME": HOME / "tests.sqlite3"}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
