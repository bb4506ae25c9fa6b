import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from tests.controlplane.pages.at_scale import seed
from tests.controlplane.pages.installation import logged_in


def query_counts(tenants, days, now):
    counts = {}
    with transaction.atomic():
        pages, client = seed(tenants, days, now), logged_in("admin")
        for name, url in pages.items():
            with CaptureQueriesContext(connection) as queries:
                assert client.get(url).status_code == 200, url
            counts[name] = len(queries)
        transaction.set_rollback(True)
    return counts


@pytest.mark.django_db
def test_no_page_makes_more_queries_for_more_tenants_or_history(monkeypatch):
    now = timezone.now()
    monkeypatch.setattr(timezone, "now", lambda: now)
    assert query_counts(80, 30, now) == query_counts(4, 1, now)
