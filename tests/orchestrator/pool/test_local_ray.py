"""The command end to end, on the private Ray that it starts."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from orchestrator.pool.local_ray import replaced
from orchestrator.runs.folder import RunFolder
from tests.support.chaos import last_step_in
from tests.support.cli import raysft, write_config
from tests.support.namespaces import ISOLATED, is_loopback, outside_calls, require_isolation, traced
from tests.support.processes import Command
from tests.support.runs import Run, assert_same_curves

NAME, SECRET = "запуск 训练🚀 '[a]' 100%", "hunter2-7f3a"
ENDLESS = ["train.steps=100000", "train.eval_every=7", "train.patience=null", "train.lr=1e-4"]
# The pipe's reader has gone before the first line.
UNREAD = ["bash", "-c", 'exec 3> >(:); wait $!; exec "$@" >&3', "bash"]


def assert_it_listens_on_loopback_and_wants_a_token(family, gcs):
    sockets = [connection for process in family for connection in process.net_connections()]
    assert len([s for s in sockets if s.status == psutil.CONN_LISTEN]) > 5
    assert [s for s in sockets if not is_loopback(s.laddr.ip)] == []

    port = next(s.laddr.port for s in gcs.net_connections() if s.status == psutil.CONN_LISTEN)
    ask = f"from ray._raylet import GcsClient; GcsClient('127.0.0.1:{port}').get_all_node_info(timeout=5)"
    token = {name: value for name, value in gcs.environ().items() if name.startswith("RAY_AUTH")}
    quick = {**os.environ, "RAY_py_gcs_connect_timeout_s": "2"}
    answered = [
        subprocess.run([sys.executable, "-c", ask], env=env, capture_output=True).returncode == 0
        for env in (quick | token, quick)
    ]
    assert answered == [True, False]


def holding_the_secret(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if SECRET.encode() in file.read_bytes()]


def test_a_run_keeps_to_itself_and_outlives_sigkill_its_terminal_and_ctrl_c(
    make_config, tmp_path, train_on_gloo
):
    """One run meets it all, as each start of Ray and its workers is dear."""
    require_isolation("strace")
    config = make_config(*ENDLESS).model_copy(update={"name": NAME})
    folder, trace = config.output / NAME, tmp_path / "trace"
    arguments = ["train", write_config(config, tmp_path / "c.yaml"), f"env.DB_PWD={SECRET}"]
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "__init__.py").write_text("raise ImportError('a folder of the user')")

    two = ["parallel.workers=2", "env.OMP_NUM_THREADS=3"]
    with Command(*arguments, *two, folder=tmp_path) as killed:
        killed.wait_until(lambda: last_step_in(folder) > 7)
        workers = RunFolder(folder).read_record().document()["hardware"]
        assert [worker["threads"] for worker in workers] == [3, 3]
        family, paused = killed.family(), psutil.Process(workers[0]["pid"])
        gcs = next(process for process in family if process.name() == "gcs_server")
        ray_folder = Path(gcs.environ()["RAY_AUTH_TOKEN_PATH"]).parent
        paused.suspend()  # Each further step would have to be taken again below.
        assert_it_listens_on_loopback_and_wants_a_token(family, gcs)
        assert holding_the_secret(ray_folder / "session_latest" / "logs") == []
        paused.resume()
        killed.wait_until(lambda: any(folder.glob(".staging/*/step-*/weights")), pause=0.005)
        killed.process.kill()
        assert killed.finish() == -signal.SIGKILL
    assert not ray_folder.exists()
    assert not re.search(r"INFO|WARNING|Warning|pid=|\x1b", killed.output)

    reached = last_step_in(folder)
    with Command(*arguments, folder=tmp_path, prefix=[*ISOLATED, *traced(trace), *UNREAD]) as last:
        last.wait_until(lambda: last_step_in(folder) > reached)
        os.killpg(last.process.pid, signal.SIGHUP)
        reached = last_step_in(folder)
        last.wait_until(lambda: last_step_in(folder) > reached + 7)
        os.killpg(last.process.pid, signal.SIGINT)
        assert last.finish() == 130
    assert not re.search(r"Traceback|Broken pipe|INFO|WARNING|Warning|pid=", last.output)
    assert outside_calls(trace.read_text()) == set()

    record = (run := Run(folder)).record
    assert [attempt["status"] for attempt in record["attempts"]] == ["killed", "interrupted"]
    assert (record["status"], record["attempts"][1]["from_step"] >= 7) == ("interrupted", True)
    assert {"torch", "peft", "ray", "raysft"} <= set(record["versions"])
    assert (folder / "adapter" / "adapter_config.json").exists()
    assert holding_the_secret(folder) == []
    whole = train_on_gloo(make_config(*ENDLESS, "name=whole"), record["last_step"])
    assert_same_curves(run.curves, whole.curves)


def test_a_private_name_that_has_moved_is_not_passed_over():
    with pytest.raises(AttributeError), replaced("ray._private.node.Node.moved_away", None):
        pass


@pytest.mark.parametrize("address", ["127.0.0.1:1", "http://127.0.0.1:8265"])
def test_an_address_that_cannot_be_joined_is_refused(
    make_config, tmp_path, capsys, monkeypatch, address
):
    monkeypatch.setenv("RAY_ADDRESS", address)
    result = raysft(
        capsys, "train", write_config(make_config(), tmp_path / "c.yaml"), new_pool=None
    )
    assert (result.status, "RAY_ADDRESS" in result.err) == (2, True)
