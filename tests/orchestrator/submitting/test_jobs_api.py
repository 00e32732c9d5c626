import socket
from pathlib import Path

from orchestrator.submitting.jobs_api import DEFAULT_ADDRESS, jobs_address


def test_the_token_is_found_where_ray_keeps_it(submit, dashboard, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert "wants a token" in submit().err
    (file := Path.home() / ".ray" / "auth_token").parent.mkdir(parents=True)
    file.write_text("another\n")
    assert "refuses this machine's token" in submit().err
    file.write_text("two\nlines")
    assert "one line" in submit().err
    file.write_text(f"{dashboard.token}\r\n", encoding="utf-8-sig")
    assert submit().status == 0
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "absent")
    assert "absent: the token cannot be read" in submit().err


def test_a_cluster_that_asks_for_no_token_is_sent_none(submit, dashboard):
    dashboard.token, dashboard.version = None, "2.40.0"
    result = submit()
    assert (result.status, set(dashboard.headers_seen)) == (0, {None})
    assert "runs Ray 2.40.0" in result.out


def test_addresses(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://second:1")
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "https://first/ray/")
    assert [jobs_address("given:1"), jobs_address(None)] == ["http://given:1", "https://first/ray"]
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS")
    assert jobs_address(None) == "http://second:1"
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert jobs_address(None) == DEFAULT_ADDRESS


def test_an_address_without_a_dashboard(submit, dashboard):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = submit("--address", f"127.0.0.1:{closed.getsockname()[1]}")
    assert (result.status, "port-forward" in result.err) == (2, True)
    result = submit("--address", f"127.0.0.1:{dashboard.server_port}/else/where")
    assert (result.status, "is no Ray dashboard" in result.err) == (2, True)
