import signal
import sys
from argparse import ArgumentParser
from typing import Any

import waitress
from django.conf import settings
from django.core.wsgi import get_wsgi_application

from controlplane.management import base
from controlplane.processes import addresses
from controlplane.processes.children import end_with_parent
from controlplane.processes.memory import give_back_free_memory


class Command(base.Command):
    help = "Run only the dashboard and the REST API."

    def add_arguments(self, parser: ArgumentParser) -> None:
        addresses.add_host_and_port(parser, 8000)

    def handle(self, host: str, port: int, **options: Any) -> None:
        end_with_parent()
        addresses.require_free(host, port, "--port")
        settings.ALLOWED_HOSTS = [*settings.ALLOWED_HOSTS, *addresses.names_of(host)]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sys.exit())
        give_back_free_memory()
        application = get_wsgi_application()
        waitress.serve(
            application, host=host, port=port, threads=8, ident="Batchwright", **_proxy()
        )


def _proxy() -> dict[str, Any]:
    """Waitress reads that proxy's headers, and drops anyone else's."""
    if not settings.TRUSTED_PROXY:
        return {}
    return {
        "trusted_proxy": settings.TRUSTED_PROXY,
        "trusted_proxy_count": settings.PROXY_HOPS,
        "trusted_proxy_headers": "x-forwarded-for x-forwarded-proto",
    }
