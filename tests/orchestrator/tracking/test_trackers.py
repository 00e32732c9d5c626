"""The real SwanLab and TensorBoard, in their real processes."""

import inspect
import shutil
import subprocess
from importlib.util import find_spec

import pytest

from orchestrator import events
from orchestrator.config.tracking_section import TrackingSection
from orchestrator.tracking import processes, tracked
from orchestrator.tracking.trackers import TRACKERS, TensorBoard
from orchestrator.tracking.uploader import Uploader
from tests.support.folders import metrics_of, write_run, write_sweep
from tests.support.trackers import KEY, OfflineRun, tensorboard_points

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("swanlab", "tensorboardX", "tensorboard"))),
    reason="the trackers are not installed",
)
RIGHT = [("a", "b", "c", "b")] * 4


@pytest.fixture
def track(make_config, real_record, tmp_path):
    """Tracks a finished run online, and gives the warnings."""

    def track(host, losses=(3, 2, 1), **changes):
        folder = write_run(tmp_path / "run", real_record, metrics_of(losses), **changes)
        config = make_config("tracking.swanlab=online", f"tracking.host={host}")
        with events.gathering_warnings() as warnings, tracked(config, folder):
            pass
        return " ".join(warnings)

    return track


def steps(points):
    return [step for step, _ in points]


def to_tensorboard(folder):
    """In this process: another would take seconds to import torch, as tensorboardX does."""
    Uploader(TensorBoard(None, folder)).finish()


def files_with_key(folder):
    return [p for p in folder.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


def test_every_tracker_is_whole_and_has_a_key_that_is_off_by_default():
    for key, tracker in TRACKERS.items():
        assert not getattr(TrackingSection(), key)
        assert tracker.name and not inspect.isabstract(tracker)


def test_every_step_is_there_once_across_a_resume_and_a_dead_server_costs_nothing(
    make_config, train_on_gloo, data_files, dead_port, monkeypatch, tmp_path, capfd
):
    tested = f"data.test={data_files['test']}", "blind_test.max_new_tokens=2"
    folder = train_on_gloo(make_config(*tested, "tracking.swanlab=offline"), pause_at=5).folder
    to_tensorboard(folder)
    before = OfflineRun(folder)
    for points in (before.points, tensorboard_points(folder)):
        assert steps(points["train/loss"]) == [1, 2, 3, 4, 5]
    shutil.rmtree(folder / "checkpoints" / "step-000005")  # So steps 4 and 5 are taken again.
    monkeypatch.setenv("SWANLAB_DEBUG", "1")
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda c, **k: started.append(c) or popen(c, **k))
    online = f"tracking={{swanlab: cloud, host: '{dead_port}', tensorboard: true}}"
    run = train_on_gloo(make_config(*tested, online))
    assert (run.record["status"], run.record["attempts"][-1]["from_step"]) == ("finished", 3)
    assert any(f"does not answer at {dead_port}" in text for text in run.record["warnings"])
    assert str(started).count("'orchestrator.tracking'") == 2
    assert KEY not in str(started) + "".join(capfd.readouterr())
    assert not files_with_key(tmp_path)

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


def test_a_server_gets_each_step_once_across_a_resume(track, server):
    assert not track(server.address, (3, 2), status="interrupted")
    assert not track(server.address, (3, 2, 1), answers=RIGHT)
    assert (len(server.runs), set(server.keys)) == (1, {KEY})
    assert server.points["train/loss"] == [(1, 2), (2, 2), (3, 1), (4, 1)]
    assert server.points["blind_test/gain/exact_match"] == [(4, 1)]


@pytest.mark.parametrize(
    ("fault", "warning"),
    [("login", "refused the login"), ("upload", "HTTP 403"), ("hang", "did not take everything")],
)
def test_a_server_that_fails_is_named_and_a_whole_copy_stays(
    track, server, monkeypatch, tmp_path, fault, warning
):
    server.fault = fault
    if fault == "hang":
        finish = processes._TrackerProcess.finish
        patience = iter([3, 60])
        monkeypatch.setattr(
            processes._TrackerProcess, "finish", lambda f, _: finish(f, next(patience))
        )
    assert warning in track(server.address)
    assert steps(OfflineRun(tmp_path / "run").points["train/loss"]) == [1, 2, 3, 4]
    assert not files_with_key(tmp_path)  # This server repeats a key that it refuses.


def test_a_stored_key_goes_only_to_its_own_host(track, server, dead_port, monkeypatch, tmp_path):
    monkeypatch.delenv("SWANLAB_API_KEY")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.netrc").write_text(f"machine {dead_port} login {dead_port} password {KEY}")
    assert "has no key" in track(server.address)
    assert not server.keys


def test_a_sweep_is_a_group_and_its_winner_has_the_blind_test(
    terminal, make_config, real_record, tmp_path
):
    trials = [({}, "completed", [3, 2, 1]), ({}, "pruned", [3, 2.5]), ({}, "waiting", None)]
    config = make_config("tracking.swanlab=offline")
    with tracked(config, folder := tmp_path / "wide"):
        write_sweep(folder, real_record, trials, RIGHT)
    to_tensorboard(folder)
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
