import pytest

from orchestrator.submitting import job_logs
from tests.orchestrator.submitting.dashboard import DROP, running


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ({"status": "SUCCEEDED", "driver_exit_code": 0}, 0, ""),
        ({"status": "FAILED", "driver_exit_code": 1}, 1, ""),
        ({"status": "FAILED", "driver_exit_code": 2}, 2, ""),
        ({"status": "FAILED", "driver_exit_code": -9}, 137, "ended with status -9"),
        ({"status": "FAILED", "message": "no disk"}, 1, "no disk"),
        ({"status": "STOPPED"}, 1, "was stopped"),
    ],
)
def test_the_exit_status_is_the_jobs(submit, dashboard, ending, status, said):
    dashboard.moments = [ending | {"logs": "last words"}]
    result = submit()
    assert (result.status, "last words" in result.out, said in result.out) == (status, True, True)


def test_each_line_is_shown_once_and_as_text_though_the_tunnel_drops(submit, dashboard):
    whole = {"status": "SUCCEEDED", "logs": "one\ntwo\n\x1b[2J[red]three\n"}
    dashboard.moments = [running(""), running("one\ntw"), DROP, DROP, running("one\ntwo\n"), whole]
    lines = submit().out.splitlines()
    assert [lines[-4], *lines[-2:]] == ["one", "two", r"\x1b[2J[red]three"]
    assert "trying again" in lines[-3]


def test_a_cluster_that_stays_away_is_given_up_on(submit, dashboard, monkeypatch):
    monkeypatch.setattr(job_logs, "PATIENCE_SECONDS", 0.05)
    dashboard.moments = [DROP]
    result = submit()
    assert (result.status, "may still be running" in result.err) == (1, True)
