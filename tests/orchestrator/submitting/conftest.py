import threading

import pytest

from tests.orchestrator.submitting.dashboard import Dashboard


@pytest.fixture
def dashboard(monkeypatch):
    server = Dashboard()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("RAY_AUTH_TOKEN", server.token)
    monkeypatch.setattr("orchestrator.submitting.following.POLL_SECONDS", 0)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    """The current folder, with a config and its data."""
    folder = tmp_path / "laptop"
    folder.mkdir()
    (folder / "train.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    (folder / "job.yaml").write_text("model: {path: org/model}\ndata: {train: train.jsonl}\n")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    return folder
