import io
import threading
import zipfile
from pathlib import Path

import pytest

from orchestrator import load_config
from orchestrator.submitting import package
from orchestrator.submitting.inputs import gather_inputs, rooted_paths
from tests.orchestrator.submitting.dashboard import Dashboard, offer_run
from tests.support.cli import raysft


@pytest.fixture
def dashboard(monkeypatch):
    server = Dashboard()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("RAY_AUTH_TOKEN", server.token)
    monkeypatch.setattr("orchestrator.submitting.job_logs.POLL_SECONDS", 0)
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
    monkeypatch.setattr(
        "orchestrator.submitting.package.OUR_PACKAGES", ()
    )  # They take long to zip.
    return folder


@pytest.fixture
def ship(laptop, tmp_path):
    def unpacked(*overrides, shared=(), file=Path("job.yaml")):
        rooted = rooted_paths(file, overrides)
        inputs = gather_inputs(load_config(file, overrides), rooted, shared)
        content = package.build_package(inputs.config, inputs.uploads)
        zipfile.ZipFile(io.BytesIO(content)).extractall(tmp_path / "cluster")
        return tmp_path / "cluster"

    return unpacked


@pytest.fixture
def submit(capsys, laptop, dashboard):
    return lambda *arguments: raysft(capsys, "submit", "job.yaml", *arguments)


@pytest.fixture
def fetch(submit, dashboard, tmp_path_factory):
    def run(files):
        offer_run(dashboard, tmp_path_factory.mktemp("cluster"), files)
        return submit("--run", "none", "--fetch", "got")

    return run
