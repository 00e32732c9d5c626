"""The real SwanLab and TensorBoard, in their real follower processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
import pytest

from orchestrator import InputError, events
from orchestrator.tracking import followers, tracked
from tests.support.folders import metrics_of, write_run, write_sweep
from tests.support.trackers import OfflineRun, swanlab_server, tensorboard_points

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("swanlab", "tensorboardX", "tensorboard"))),
    reason="the trackers are not installed",
)
KEY = "planted-key-5c1e0d7a"
RIGHT = [("a", "b", "c", "b")] * 4


@pytest.fixture(autouse=True)
def dead_port(monkeypatch, tmp_path):
    """Bound and not listening. SwanLab looks there unless a test names a server, never outside."""
    for name in [name for name in os.environ if "SWANLAB" in name or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{holder.getsockname()[1]}"
        monkeypatch.setenv("SWANLAB_API_HOST", address)
        monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "home"))
        monkeypatch.setenv("SWANLAB_API_KEY", KEY)
        monkeypatch.chdir(tmp_path)
        yield address


@pytest.fixture
def server():
    with swanlab_server() as server:
        yield server


@pytest.fixture
def follow(make_config, real_record, tmp_path):
    """Tracks a finished run online, and gives the warnings."""

    def follow(host, losses=(3, 2, 1), **changes):
        folder = write_run(tmp_path / "run", real_record, metrics_of(losses), **changes)
        config = make_config("tracking.swanlab=online", f"tracking.host={host}")
        with events.gathering_warnings() as warnings, tracked(config, folder):
            pass
        return " ".join(warnings)

    return follow


def steps(points):
    return [step for step, _ in points]


def files_with_key(folder):
    return [p for p in folder.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


def test_every_step_is_there_once_across_a_resume(make_config, train_on_gloo, data_files):
    config = make_config(
        "tracking={swanlab: offline, tensorboard: true}",
        f"data.test={data_files['test']}",
        "blind_test.max_new_tokens=2",
    )
    folder = train_on_gloo(config, pause_at=5).folder
    before = OfflineRun(folder)
    assert steps(before.points["train/loss"]) == [1, 2, 3, 4, 5]
    shutil.rmtree(folder / "checkpoints" / "step-000005")  # So steps 4 and 5 are taken again.
    run = train_on_gloo(config)
    assert run.record["attempts"][-1]["from_step"] == 3

    after = OfflineRun(folder)
    assert (after.start.id, after.start.name, after.state) == (before.start.id, "run", "FINISHED")
    assert (after.config["train.lr"], after.config["lora.rank"]) == (3e-3, 4)
    for points in (after.points, tensorboard_points(folder)):
        for name in ("loss", "lr", "grad_norm", "token_accuracy"):
            assert steps(points[f"train/{name}"]) == [1, 2, 3, 4, 5, 6]
            assert [value for _, value in points[f"train/{name}"]] == pytest.approx(run.curve(name))
        assert steps(points["speed/tokens_per_second"]) == [1, 2, 3, 4, 5, 6]
        assert steps(points["validation/loss"]) == [0, 3, 6]
        cut_off = run.record["blind_test"]["adapter"]["cut_off"]
        assert points["blind_test/adapter/cut_off"] == [(6, pytest.approx(cut_off))]
        peak = run.record["performance"]["peak_memory_gib"]
        assert points["summary/peak_memory_gib"] == [(6, pytest.approx(peak))]


def test_a_dead_server_costs_nothing_and_the_key_is_written_nowhere(
    make_config, train_on_gloo, dead_port, monkeypatch, tmp_path, capfd
):
    monkeypatch.setenv("SWANLAB_DEBUG", "1")
    with pytest.MonkeyPatch.context() as spying:
        started, popen = [], subprocess.Popen
        spying.setattr(subprocess, "Popen", lambda c, **k: started.append(c) or popen(c, **k))
        run = train_on_gloo(make_config("tracking.swanlab=cloud", f"tracking.host={dead_port}"))
    assert run.record["status"] == "finished"
    assert any(f"does not answer at {dead_port}" in text for text in run.record["warnings"])
    assert steps(OfflineRun(run.folder).points["train/loss"]) == [1, 2, 3, 4, 5, 6]
    assert "orchestrator.tracking.following" in str(started)
    assert KEY not in str(started) + "".join(capfd.readouterr())
    assert not files_with_key(tmp_path)


def test_a_server_gets_each_step_once_across_a_resume(follow, server):
    assert not follow(server.address, (3, 2), status="interrupted")
    assert not follow(server.address, (3, 2, 1), answers=RIGHT)
    assert (len(server.runs), set(server.keys)) == (1, {KEY})
    assert server.points["train/loss"] == [(1, 2), (2, 2), (3, 1), (4, 1)]
    assert server.points["blind_test/gain/exact_match"] == [(4, 1)]


@pytest.mark.parametrize(
    ("fault", "warning"),
    [("login", "refused the login"), ("upload", "HTTP 403"), ("hang", "did not take everything")],
)
def test_a_server_that_fails_is_named_and_a_whole_copy_stays(
    follow, server, monkeypatch, tmp_path, fault, warning
):
    server.fault = fault
    if fault == "hang":
        finish = followers._Follower.finish
        patience = iter([3, 60])
        monkeypatch.setattr(followers._Follower, "finish", lambda f, _: finish(f, next(patience)))
    assert warning in follow(server.address)
    assert steps(OfflineRun(tmp_path / "run").points["train/loss"]) == [1, 2, 3, 4]
    assert not files_with_key(tmp_path)  # This server repeats a key that it refuses.


def test_a_stored_key_goes_only_to_its_own_host(follow, server, dead_port, monkeypatch, tmp_path):
    monkeypatch.delenv("SWANLAB_API_KEY")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.netrc").write_text(f"machine {dead_port} login {dead_port} password {KEY}")
    assert "has no key" in follow(server.address)
    assert not server.keys


def test_a_sweep_is_a_group_and_its_winner_has_the_blind_test(
    terminal, make_config, real_record, tmp_path
):
    trials = [({}, "completed", [3, 2, 1]), ({}, "pruned", [3, 2.5]), ({}, "waiting", None)]
    config = make_config("tracking={swanlab: offline, tensorboard: true}")
    with tracked(config, folder := tmp_path / "wide"):
        write_sweep(folder, real_record, trials, RIGHT)
    assert not terminal.warnings
    winner, pruned = runs = [OfflineRun(folder / "trials" / name) for name in ("000", "001")]
    assert [(run.start.group, run.start.name) for run in runs] == [
        ("wide", "wide-000"),
        ("wide", "wide-001"),
    ]
    assert winner.start.id != pruned.start.id
    assert pruned.points["validation/loss"] == [(0, 3), (2, 2.5)]
    assert not pruned.points["blind_test/adapter/exact_match"]
    for points in (winner.points, tensorboard_points(folder / "trials/000")):
        assert points["blind_test/adapter/exact_match"] == [(4, 1)]


def test_a_follower_ends_with_a_killed_driver(make_config, real_record, server, tmp_path):
    server.fault = "hang"
    folder = write_run(tmp_path / "run", real_record, metrics_of([3, 2]), status="running")
    config = make_config("tracking.swanlab=online", f"tracking.host={server.address}")
    script = (
        "import json, pathlib, sys; from orchestrator import load_config, tracking\n"
        "config, folder = load_config(json.loads(sys.argv[1])), pathlib.Path(sys.argv[2])\n"
        "with tracking.tracked(config, folder): input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, json.dumps(config.recorded()), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    ) as driver:
        assert b"SwanLab: http://127.0.0.1" in driver.stdout.readline()
        (follower,) = psutil.Process(driver.pid).children()
        driver.kill()
    deadline = time.monotonic() + 30
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if follower.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(follower.pid)
            time.sleep(0.05)


def test_mistakes_are_refused_before_a_worker_starts(make_config, train_on_gloo, monkeypatch):
    with pytest.raises(InputError, match="workers, which need no key") as refusal:
        train_on_gloo(make_config(f"env.SWANLAB_API_KEY={KEY}"))
    assert KEY not in str(refusal.value)
    monkeypatch.setattr(followers, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"tracking\.swanlab needs .* `swanlab` extra"):
        train_on_gloo(make_config("tracking.swanlab=offline"))
    assert not (make_config().output / "run" / "record.json").exists()
