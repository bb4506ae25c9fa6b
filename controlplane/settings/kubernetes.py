"""The cluster whose HPAs scale the pools that run as pods."""

import re

from controlplane.settings.variables import address, setting


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise ValueError(f'"{text}" must be up to 63 lower-case letters, digits and inner dashes.')
    return text


KUBERNETES_URL = setting("KUBERNETES_URL", "", address)
KUBERNETES_NAMESPACE = setting("KUBERNETES_NAMESPACE", "batchwright", _namespace)
