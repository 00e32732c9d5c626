"""The files that are written, and how a browser takes them."""

import pytest

from orchestrator.workflows.report import make_report
from tests.orchestrator.reporting.planted import everywhere
from tests.support.browser import CHROMIUM, browser_tab
from tests.support.cli import raysft
from tests.support.folders import metrics_of, write_run, write_sweep

MARKUP = '</pre></title><script>document.title="ran"</script><img src="nothing.png">{{7*7}}$x^$'


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_pages_open_without_errors_or_requests_and_markup_stays_text(real_record, tmp_path):
    run, sweep = everywhere(MARKUP, real_record, tmp_path)
    other = write_run(tmp_path / "other", real_record, metrics_of([3, 2]), name=MARKUP)
    pages = make_report([run]), make_report([sweep]), make_report([run, sweep, other], tmp_path)
    (control := tmp_path / "control.html").write_text(MARKUP)
    with browser_tab() as tab:
        assert tab.open(control) and tab.evaluate("document.title") == "ran"
        for page in pages:
            assert tab.open(page) == []
            assert tab.evaluate("document.querySelectorAll('script, img').length") == 0
            assert MARKUP in tab.evaluate("document.body.innerText")
            assert tab.evaluate("document.querySelector('svg').getBBox().height") > 100


def test_attempts_show_what_they_cost(real_record, tmp_path):
    started = real_record["attempts"][0] | {
        "started": "2025-01-01T00:00:00+00:00",
        "ended": "2025-01-01T00:01:00+00:00",
    }
    lost = {"from_step": 0, "to_step": 3, "steps_lost": 1, "workers": 16, "cause": "A node left."}
    changes = {"attempts": [started | lost, started | {"from_step": 2}], "useful_share": 0.75}
    run = write_run(tmp_path / "run", real_record, metrics_of([3, 2, 1]), **changes)
    page = make_report([run]).read_text().partition("<summary>record.json")[0]
    for text in ("0 to 3, 1 lost", "A node left.", "Restart from step 2", "0:02:00, 75% of it"):
        assert text in page


def test_a_sweep_that_failed_has_a_page(real_record, tmp_path, capsys):
    sweep = write_sweep(tmp_path / "sweep", real_record, [({"seed": 1}, "failed", None)])
    assert "No trial has given a result" in make_report([sweep]).read_text()
    assert (
        "no winner to compare"
        in raysft(
            capsys, "report", sweep, write_run(tmp_path / "run", real_record, metrics_of([3]))
        ).err
    )
