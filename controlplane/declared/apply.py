"""Make the tenants and pools what a file says, in one transaction."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from django.db import transaction

from controlplane.declared.document import Document, Path, Unreadable, read_document
from controlplane.declared.edits import propose_edits, wanted_values
from controlplane.declared.pools import declared_pool, write_pool
from tenants import fields as check
from tenants.access import Actor, Role
from tenants.actions import create_tenant, tenant_fields, update_tenant
from tenants.errors import Conflict, Invalid
from tenants.models import Tenant
from workers.actions import check_new_pool
from workers.models import Pool


@dataclass
class Outcome:
    """What applying a file did to one thing in it, or would do."""

    kind: str
    slug: str
    created: bool
    changed: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Each has "id" (None in a dry run), "knob", "from" and "to", in the order of their series.
    proposed: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def apply_text(
    text: str, *, by: Actor, dry_run: bool = False, force: bool = False, source: str = "The file"
) -> list[Outcome]:
    """Raises Invalid, naming `source` and the line, and then nothing has changed.

    `force` also proposes knob values that a change has replaced since the file was written.
    """
    by.require(Role.ADMIN)
    try:
        document = read_document(text)
    except Unreadable as error:
        raise Invalid(f"{source}, line {error.line}: {error}") from None
    with transaction.atomic():
        outcomes = _Application(document, source, by, force).run()
        transaction.set_rollback(dry_run)
    for outcome in outcomes if dry_run else ():
        outcome.proposed = [change | {"id": None} for change in outcome.proposed]
    return outcomes


def _entries(value: Any) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise ValueError('a list, each entry starting with "- slug:"')
    return value or []


_SECTIONS = dict.fromkeys(("tenants", "pools"), _entries)


@dataclass
class _Application:
    document: Document
    source: str
    by: Actor
    force: bool

    def run(self) -> list[Outcome]:
        with self._placed(()):
            if self.document.value is None:
                raise Invalid("It is empty. Declare tenants, pools or both.")
            sections = check.checked(self.document.value, _SECTIONS)
        tenants = self._by_slug("tenants", sections.get("tenants", []))
        pools = self._by_slug("pools", sections.get("pools", []))
        outcomes = []
        for slug, (path, fields) in tenants.items():
            with self._placed(path, f'tenant "{slug}"'):
                outcomes.append(self._tenant(slug, fields))
        written = {}
        for slug, (path, fields) in pools.items():
            with self._placed(path, f'pool "{slug}"'):
                written[slug] = self._pool(slug, fields)
        # Only now does every pool exist that a knob may name.
        for slug, (path, fields) in pools.items():
            with self._placed(path, f'pool "{slug}"'):
                outcomes.append(self._knobs(*written[slug], fields))
        return outcomes

    def _by_slug(self, section: str, entries: list[Any]) -> dict[str, tuple[Path, dict[str, Any]]]:
        found: dict[str, tuple[Path, dict[str, Any]]] = {}
        for index, fields in enumerate(entries):
            path = (section, str(index))
            with self._placed(path):
                if not isinstance(fields, dict) or "slug" not in fields:
                    raise Invalid(f'Each entry of {section} needs a slug, as in "- slug: acme".')
                slug = check.checked_field("slug", fields["slug"], check.slug)
                if slug in found:
                    first = self.document.line_of(found[slug][0])
                    raise Invalid(f'"{slug}" is declared twice, first on line {first}.', "slug")
            found[slug] = (path, fields)
        return found

    def _tenant(self, slug: str, fields: dict[str, Any]) -> Outcome:
        tenant = Tenant.objects.filter(slug=slug).first()
        if tenant is None:
            create_tenant(fields, by=self.by)
            return Outcome("tenant", slug, created=True)
        before = tenant_fields(tenant)
        after = tenant_fields(update_tenant(tenant, fields, by=self.by))
        return Outcome("tenant", slug, created=False, changed=check.differences(before, after))

    def _pool(self, slug: str, fields: dict[str, Any]) -> tuple[Pool, Outcome]:
        existing = Pool.objects.filter(slug=slug).first()
        before = declared_pool(existing) if existing else None
        pool = write_pool(existing, fields, by=self.by, check_later=True)
        changed = check.differences(before, declared_pool(pool)) if before else {}
        return pool, Outcome("pool", slug, created=existing is None, changed=changed)

    def _knobs(self, pool: Pool, outcome: Outcome, fields: dict[str, Any]) -> Outcome:
        if outcome.created:
            check_new_pool(pool)
        wanted = wanted_values(pool, fields)
        last_file = None if self.force else pool.declared
        edits = propose_edits(pool, wanted, by=self.by, last_file=last_file)
        Pool.objects.filter(pk=pool.pk).update(declared=pool.declared | wanted)
        outcome.notes = edits.notes
        outcome.proposed = [
            {"id": change.pk, "knob": change.knob, "from": change.from_value, "to": change.to_value}
            for change in edits.proposed
        ]
        return outcome

    @contextmanager
    def _placed(self, path: Path, thing: str = "") -> Iterator[None]:
        """Put the file, the line and the thing at the head of any error raised inside."""
        try:
            yield
        except (Invalid, Conflict) as error:
            inner = getattr(error, "field", "")
            full = (*path, *inner.split(".")) if inner else path
            place = f"{self.source}, line {self.document.line_of(full)}"
            raise Invalid(f"{place}{thing and ', '}{thing}: {error}", ".".join(full)) from None
