"""Where each gateway is reached, and whose certificates its callers trust."""

import ssl
from collections import defaultdict
from functools import cache

from django.conf import settings

from workers.models import GatewayLease

_UNANNOUNCED = "http://127.0.0.1:8001"


def gateway_urls() -> dict[str, str]:
    """By name. One that has never run is looked for at this machine's usual port."""
    urls = defaultdict(lambda: _UNANNOUNCED, GatewayLease.objects.values_list("name", "url"))
    if settings.GATEWAY_URL:
        urls[settings.GATEWAY_NAME] = settings.GATEWAY_URL
    return urls


@cache
def trusting() -> ssl.SSLContext:
    """For calls to a gateway."""
    context = ssl.create_default_context()
    if settings.TLS_CA:
        context.load_verify_locations(settings.TLS_CA)
    return context
