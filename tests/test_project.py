"""What holds for the repository as a whole."""

import re

import pytest
from django.core.management import call_command

from tests.stack import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.django_db
def test_the_migrations_match_the_models():
    call_command("makemigrations", "--check", "--dry-run")


def test_every_link_in_the_manual_leads_to_a_file():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    ]
    assert links
    assert [
        f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()
    ] == []


def test_every_setting_is_listed():
    sources = "".join(path.read_text() for path in (ROOT / "controlplane/settings").glob("*.py"))
    listed = (ROOT / "docs/settings.md").read_text()
    names = re.findall(r'setting\(\s*"([A-Z_]+)"', sources)
    assert names
    assert [name for name in names if f"`{name}`" not in listed] == []
