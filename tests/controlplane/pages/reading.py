"""Read a page as a person would."""

import json
import re
from html import unescape


def text(response, status=200):
    assert response.status_code == status, response.content[-2000:]
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", response.content.decode())).split())


def figure(response, key):
    """The Plotly figure of the chart with this key."""
    found = re.search(rf'id="{key}-chart" data-figure="([^"]*)"', response.content.decode())
    return json.loads(unescape(found[1]))


def traces(response, key):
    return {trace["name"]: trace for trace in figure(response, key)["data"]}


def is_disabled(response, label):
    (attributes,) = re.findall(rf"<button([^>]*)>{label}</button>", response.content.decode())
    return " disabled" in attributes


def submit(client, url, /, **typed):
    """Open a form, type over some of its fields, and send it."""
    shown = {field.name: field.value() for field in client.get(url).context["form"]}
    sent = {
        name: value
        for name, value in (shown | typed).items()
        if value is not None and value is not False
    }
    return client.post(url, sent, follow=True)
