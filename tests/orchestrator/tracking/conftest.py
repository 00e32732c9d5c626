import os
import re
import socket

import pytest

from tests.support.folders import real_record  # noqa: F401
from tests.support.trackers import KEY, swanlab_server


@pytest.fixture(autouse=True)
def dead_port(monkeypatch, tmp_path):
    """Bound and not listening. The trackers look there unless a test names a server, never outside."""
    for name in [name for name in os.environ if re.search("(?i)swanlab|wandb|mlflow|proxy", name)]:
        monkeypatch.delenv(name)
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{holder.getsockname()[1]}"
        monkeypatch.setenv("SWANLAB_API_HOST", address)
        monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "home"))
        monkeypatch.setenv("SWANLAB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_BASE_URL", address)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        for kind in ("CONFIG", "CACHE", "DATA"):
            monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
        monkeypatch.chdir(tmp_path)
        yield address


@pytest.fixture
def server():
    with swanlab_server() as server:
        yield server
