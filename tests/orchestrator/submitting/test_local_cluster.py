"""From a folder outside the checkout, through the real Jobs API, to cluster/local."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.namespaces import ISOLATED, is_loopback, outside_calls, require_isolation, traced
from tests.support.processes import Command
from tests.support.runs import Run
from tests.support.waiting import wait_for

UP = Path(__file__).parents[3] / "cluster" / "local" / "up.py"
SECRET = "hunter2-of-the-config"


class LocalCluster:
    def __init__(self, folder):
        self.trace, self.output, log = folder / "trace", folder / "kept", folder / "up.log"
        config = yaml.safe_load(UP.with_name("cluster.yaml").read_text())
        (folder / "cluster.yaml").write_text(yaml.safe_dump(config | {"idle_timeout_minutes": 30}))
        arguments = [folder / "cluster.yaml", "--port", "0"]
        with log.open("w") as file:
            self.process = psutil.Popen(
                [*ISOLATED, *traced(self.trace), sys.executable, UP, *arguments],
                cwd=folder,
                env={**os.environ, "RAYSFT_OUTPUT": str(self.output)},
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        self.log = log
        self.inside = ["nsenter", f"-t{self.process.pid}", "-U", "-n", "--preserve-credentials"]

    def wait_until_up(self):
        def settings():
            assert self.process.poll() is None, self.log.read_text()
            return dict(re.findall(r"(RAY_\w+)=(\S+)", self.log.read_text()))

        self.env = wait_for(settings)
        self.token_file = Path(self.env["RAY_AUTH_TOKEN_PATH"])

    def family(self):
        return self.process.children(recursive=True) if self.process.poll() is None else []

    def workers(self):
        raylets = 0
        for process in self.family():
            with suppress(psutil.Error):
                raylets += process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
        return raylets - 1

    def shorten_idle_timeout(self):
        """Only now, so that a slow machine's nodes don't go while its workers are starting."""
        live = self.token_file.with_name("ray_bootstrap_config.yaml")
        text = yaml.safe_dump(yaml.safe_load(live.read_text()) | {"idle_timeout_minutes": 0.02})
        live.with_name("new").write_text(text)
        live.with_name("new").replace(live)

    def listening_addresses(self):
        command = [*self.inside, "ss", "--no-header", "--listening", "--tcp", "--numeric"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return [line.split()[3].rpartition(":")[0].strip("[]") for line in lines.splitlines()]


@pytest.fixture
def cluster(tmp_path):
    require_isolation("strace", "nsenter", "ss")
    local = LocalCluster(tmp_path)
    try:
        local.wait_until_up()
        yield local
    finally:
        for process in [*local.family(), local.process]:
            with suppress(psutil.Error):
                process.kill()
        local.process.wait()


def test_nodes_come_up_from_zero_the_run_is_fetched_and_they_go(
    cluster, tmp_path, tiny_model, data_files
):
    laptop = tmp_path / "laptop"
    shutil.copytree(tiny_model("llama"), laptop / "model")
    shutil.copy(data_files["train"], laptop / "train.jsonl")
    shutil.copy(data_files["test"], laptop / "test.jsonl")
    (laptop / ".gitignore").write_text("*\n")
    (laptop / "trainers").mkdir()
    (laptop / "trainers" / "__init__.py").write_text("raise ImportError('a folder of the user')")
    config = {
        "model": {"path": "model"},
        "data": {"train": "train.jsonl", "test": "test.jsonl"},
        "blind_test": {"max_new_tokens": 4},
        "train": {"steps": 4, "global_batch": 4, "lr": 3e-3, "eval_every": 2},
        "parallel": {"workers": 2},
    }
    (laptop / "night.yaml").write_text(yaml.safe_dump(config))

    def submit(*arguments, **env):
        env = cluster.env | env
        return Command(
            "submit", "night.yaml", *arguments, folder=laptop, env=env, prefix=cluster.inside
        )

    with submit(RAY_AUTH_TOKEN="not-the-token") as refused:
        assert (refused.finish(), "refuses this machine's token" in refused.output) == (2, True)
    assert cluster.workers() == 0

    with submit(f"env.MY_TOKEN={SECRET}", "--send-env=MY_TOKEN", "--fetch=results") as command:
        command.wait_until(lambda: time.sleep(0.5) or cluster.workers() == 2)
        assert command.finish() == 0
    listening = cluster.listening_addresses()
    cluster.shorten_idle_timeout()

    kept, fetched = Run(cluster.output / "night"), Run(laptop / "results" / "night")
    assert (fetched.record, fetched.record["status"]) == (kept.record, "finished")
    assert fetched.steps_with("loss") == [1, 2, 3, 4]
    assert len({worker["node"] for worker in fetched.record["hardware"]}) == 2
    assert "exact_match" in fetched.record["blind_test"]["base"]
    assert min(fetched.record["performance"].values()) > 0
    weights = "adapter/adapter_model.safetensors"
    assert (fetched.folder / weights).read_bytes() == (kept.folder / weights).read_bytes()
    assert [(run.folder / "checkpoints").exists() for run in (kept, fetched)] == [True, False]
    assert "Best step" in command.output and str(cluster.output) in command.output

    logs = cluster.token_file.parent / "session_latest" / "logs"
    wait_for(lambda: not list(logs.glob("raysft-fetch-*")), 60)
    shown = [path.read_bytes() for path in logs.rglob("*") if path.is_file()]
    shown += [command.output.encode(), json.dumps(kept.record).encode()]
    for secret in (SECRET.encode(), cluster.token_file.read_bytes()):
        assert not any(secret in text for text in shown)

    wait_for(lambda: cluster.workers() == 0, 120)
    cluster.process.children()[0].send_signal(signal.SIGINT)
    assert cluster.process.wait(60) == 0  # strace ends with the last process that it follows.
    assert not cluster.token_file.parent.exists()

    assert len(listening) > 10 and all(map(is_loopback, listening))
    assert outside_calls(cluster.trace.read_text()) == set()
