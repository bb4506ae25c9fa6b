"""Django settings, one file per subject. Users set them through BATCHWRIGHT_* variables."""

from controlplane.settings.api import *  # noqa: F403
from controlplane.settings.attach import *  # noqa: F403
from controlplane.settings.base import *  # noqa: F403
from controlplane.settings.billing import *  # noqa: F403
from controlplane.settings.database import *  # noqa: F403
from controlplane.settings.fleet import *  # noqa: F403
from controlplane.settings.gateway import *  # noqa: F403
from controlplane.settings.kubernetes import *  # noqa: F403
from controlplane.settings.logins import *  # noqa: F403
from controlplane.settings.pages import *  # noqa: F403
from controlplane.settings.production import *  # noqa: F403
from controlplane.settings.replicas import *  # noqa: F403
from controlplane.settings.tasks import *  # noqa: F403
