from io import StringIO

import pytest
from django.core.management import call_command

from tests.browser.chromium import page  # noqa: F401

NAME = '=1+1 <b>"é"</b></script>'


@pytest.mark.browser
def test_the_report_draws_its_charts_from_one_file_and_keeps_names_as_text(page, tmp_path):  # noqa: F811
    profile, mix, report = (tmp_path / name for name in ("gpu.csv", "mix.yaml", "advice.html"))
    profile.write_text("batch_size,latency_ms\n1,10\n64,73\n")
    mix.write_text(f"duration_s: 5\ntenants: [{{slug: '{NAME}', rate_per_s: 250}}]", "utf-8")
    flags = [
        f"--profile={profile}",
        f"--mix={mix}",
        f"--slo={NAME}=200",
        "--max-batch=1",
        "--price=2",
    ]
    call_command("advise", *flags, f"--html={report}", stdout=StringIO())

    page.goto(report.as_uri())
    page.locator("#breakpoint .scatterlayer .trace").first.wait_for()
    text = page.inner_text("main")
    assert "Fix batching first." in text
    assert "$1,460" in text
    assert f"{NAME}'s p99" in text
