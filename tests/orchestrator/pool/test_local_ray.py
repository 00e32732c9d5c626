"""The command end to end, on the private Ray that it starts."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import plain
from tests.support.cli import raysft, write_config
from tests.support.namespaces import ISOLATED, is_loopback, outside_calls, require_isolation, traced
from tests.support.processes import Command
from tests.support.runs import Run, assert_same_curves

ALL_LINEAR = {"target_modules": "all-linear"}
LONG = ["train.steps=100000", "train.eval_every=20", "train.patience=null"]


def has_checkpoint(config, step):
    return (config.output / config.name / "checkpoints" / f"step-{step:06}").exists


def test_two_workers_train_test_and_record_quietly_and_call_nobody(
    make_config, tmp_path, data_files
):
    blind = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=4"]
    config = make_config(
        "parallel.workers=2", "env={OMP_NUM_THREADS: 3, MY_TOKEN: hunter2}", *blind
    )
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "__init__.py").write_text("raise ImportError('a folder of the user')")
    require_isolation("strace")
    trace, path = tmp_path / "trace", write_config(config, tmp_path / "c.yaml")
    with Command("train", path, folder=tmp_path, prefix=[*ISOLATED, *traced(trace)]) as command:
        assert command.finish() == 0
    assert outside_calls(trace.read_text()) == set()
    run = Run(config.output / "run")
    assert_same_curves(run.curves, plain.train(config, ALL_LINEAR))
    assert run.record["status"] == "finished"
    assert [worker["threads"] for worker in run.record["hardware"]] == [3, 3]
    assert min(run.record["performance"].values()) > 0
    assert {"torch", "peft", "ray", "raysft"} <= set(run.record["versions"])
    assert "exact_match" in run.record["blind_test"]["base"]
    assert not re.search(r"INFO|WARNING|Warning|pid=|\x1b", command.output)
    assert not [
        path for path in run.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ]


def test_sigkill_in_a_save_and_in_a_later_epoch_leaves_the_unbroken_curve(
    make_config, tmp_path, train_on_gloo
):
    config = make_config(
        "train.steps=60", "train.eval_every=7", "train.patience=null", "train.lr=1e-3"
    )
    path, folder = write_config(config, tmp_path / "c.yaml"), config.output / "run"

    def saving_step_14():
        return any(folder.glob(".staging/*/step-14/weights"))

    def past_step_30():
        return '"step": 31,' in (folder / "metrics.jsonl").read_text()

    for moment, workers in [(saving_step_14, 2), (past_step_30, 1)]:
        with Command("train", path, f"parallel.workers={workers}", folder=tmp_path) as command:
            command.wait_until(moment, pause=0.005)
            command.process.kill()
            assert command.finish() == -signal.SIGKILL
    run = train_on_gloo(config)
    assert [attempt["status"] for attempt in run.record["attempts"]] == [
        "killed",
        "killed",
        "finished",
    ]
    assert run.record["attempts"][1]["from_step"] >= 7
    assert run.steps_with("loss") == list(range(1, 61))
    assert_same_curves(run.curves, plain.train(config, ALL_LINEAR))


def test_it_listens_on_loopback_wants_a_token_and_ends_on_ctrl_c(make_config, tmp_path):
    config = make_config(*LONG, "parallel.workers=2")
    with Command("train", write_config(config, tmp_path / "c.yaml"), folder=tmp_path) as command:
        command.wait_until(has_checkpoint(config, 0))
        family = {process: process.net_connections() for process in command.family()}
        sockets = [connection for connections in family.values() for connection in connections]
        assert len([s for s in sockets if s.status == psutil.CONN_LISTEN]) > 5
        assert [s for s in sockets if not is_loopback(s.laddr.ip)] == []

        gcs = next(process for process in family if process.name() == "gcs_server")
        port = next(s.laddr.port for s in family[gcs] if s.status == psutil.CONN_LISTEN)
        ask = f"from ray._raylet import GcsClient; GcsClient('127.0.0.1:{port}').get_all_node_info(timeout=5)"
        token = {
            name: value for name, value in gcs.environ().items() if name.startswith("RAY_AUTH")
        }
        quick = {**os.environ, "RAY_py_gcs_connect_timeout_s": "2"}
        assert subprocess.run([sys.executable, "-c", ask], env=quick | token).returncode == 0
        assert (
            subprocess.run([sys.executable, "-c", ask], env=quick, capture_output=True).returncode
            != 0
        )

        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    assert "Traceback" not in command.output
    run = Run(config.output / "run")
    assert run.record["status"] == "interrupted"
    assert (run.folder / "adapter" / "adapter_config.json").exists()


@pytest.mark.parametrize("address", ["127.0.0.1:1", "http://127.0.0.1:8265"])
def test_an_address_that_cannot_be_joined_is_refused(
    make_config, tmp_path, capsys, monkeypatch, address
):
    monkeypatch.setenv("RAY_ADDRESS", address)
    result = raysft(capsys, "train", write_config(make_config(), tmp_path / "c.yaml"))
    assert (result.status, "RAY_ADDRESS" in result.err) == (2, True)
