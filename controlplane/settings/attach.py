"""Attached deployments."""

from pathlib import Path

from controlplane.settings.base import HOME
from controlplane.settings.variables import setting

SECRETS_FOLDER = setting("SECRETS_FOLDER", HOME / "secrets", lambda text: Path(text).expanduser())
