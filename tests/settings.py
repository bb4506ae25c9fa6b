"""The product's settings, on a home of their own."""

import atexit
import os
import shutil
import tempfile

for name in [name for name in os.environ if name.startswith("BATCHWRIGHT_")]:
    del os.environ[name]
os.environ["BATCHWRIGHT_HOME"] = _home = tempfile.mkdtemp(prefix="batchwright-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)

from controlplane.settings import *  # noqa: E402, F403
from controlplane.settings import DATABASES, HOME  # noqa: E402

# A file, as in production, so that threads and live servers share it.
DATABASES["default"]["TEST"] = {"NAME": HOME / "tests.sqlite3"}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
