"""MLflow's real server, and W&B's real client in its offline mode."""

import json
import subprocess
import sys

import pytest

from orchestrator import InputError, events
from orchestrator.tracking import tracked
from tests.support.cli import write_config
from tests.support.folders import metrics_of, write_run, write_sweep
from tests.support.trackers import KEY, WandbRun, mlflow_server

mlflow = pytest.importorskip("mlflow")
pytest.importorskip("wandb")
BOTH = "tracking={wandb: offline, mlflow: true}"
# Its driver is killed as soon as the server has step 5, which no checkpoint holds.
VICTIM = """
import os, sys, time
from mlflow import MlflowClient
from benchmarks.without_ray import OwnProcess, main

class Doomed(OwnProcess):
    def run(self, job, report, *others):
        def passed_on(event):
            report(event)
            if getattr(event, "metrics", {}).get("step") == 5:
                client = MlflowClient()
                while not client.search_runs(
                    [found.experiment_id for found in client.search_experiments()], "metrics.`train/epoch` >= 1"
                ):
                    time.sleep(0.2)
                os.kill(os.getpid(), 9)
        return super().run(job, passed_on, *others)

main(["train", sys.argv[1]], Doomed)
"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as address:
        yield address


@pytest.fixture
def client(address, dead_port, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    client = mlflow.MlflowClient(address)
    client.runs = lambda: client.search_runs(
        [client.get_experiment_by_name(tmp_path.name).experiment_id]
    )
    client.points = lambda run, key: sorted(
        (point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)
    )
    return client


def test_a_killed_and_resumed_run_is_one_run_with_one_whole_curve(
    client, make_config, train_on_gloo, data_files, tmp_path, pytestconfig
):
    config = make_config(BOTH, f"data.test={data_files['test']}", "blind_test.max_new_tokens=2")
    job = write_config(config, tmp_path / "job.yaml")
    killed = subprocess.run(
        [sys.executable, "-c", VICTIM, job], cwd=pytestconfig.rootpath, timeout=300
    )
    assert killed.returncode == -9
    (before,) = client.runs()
    assert len(client.points(before, "train/loss")) == 5
    (first_folder,) = (config.output / "run/wandb").glob("offline-run-*")

    run = train_on_gloo(config)
    assert [(a["status"], a["from_step"]) for a in run.record["attempts"]] == [
        ("killed", 0),
        ("finished", 3),
    ]
    assert not [text for text in run.record["warnings"] if "W&B" in text or "MLflow" in text]
    (after,), offline = client.runs(), WandbRun(run.folder)
    assert (after.info.run_id, after.info.status) == (before.info.run_id, "FINISHED")
    assert (first_folder.name.endswith(offline.start.run_id), offline.exit_code) == (True, 0)
    assert after.data.params["lora.rank"] == "4"
    assert {item.key: json.loads(item.value_json) for item in offline.start.config.update}[
        "lora.rank"
    ] == 4
    test_loss = run.record["blind_test"]["adapter"]["loss"]
    for points in (lambda key: client.points(after, key), offline.points.get):
        steps, losses = zip(*points("train/loss"), strict=True)
        assert (steps, losses) == ((1, 2, 3, 4, 5, 6), pytest.approx(run.curve("loss"), abs=1e-5))
        assert [step for step, _ in points("validation/loss")] == [0, 3, 6]
        assert points("blind_test/adapter/loss") == [(6, pytest.approx(test_loss))]


def test_a_sweep_is_one_group_in_both_after_it_is_extended(
    client, make_config, real_record, tmp_path
):
    trials = [({}, "completed", [3, 2, 1]), ({}, "pruned", [3, 2.5]), ({}, "pruned", [3, 2.8])]
    for count in (2, 3):
        with tracked(make_config(BOTH), folder := tmp_path / "wide"):
            write_sweep(folder, real_record, trials[:count], [("a", "b", "c", "b")] * 4)
    runs = {run.info.run_name: run for run in client.runs()}
    assert len(client.runs()) == 4 and {run.info.status for run in runs.values()} == {"FINISHED"}
    for number in range(3):
        name, offline = f"wide-00{number}", WandbRun(folder / f"trials/00{number}")
        assert runs[name].data.tags["mlflow.parentRunId"] == runs["wide"].info.run_id
        assert (offline.start.run_group, offline.start.display_name) == ("wide", name)
        for scores in (runs[name].data.metrics, offline.summary):
            assert scores.get("blind_test/adapter/exact_match") == (None if number else 1)


def test_servers_that_are_down_are_named_and_their_keys_are_not(
    make_config, real_record, monkeypatch, tmp_path
):
    for name in ("WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN"):
        monkeypatch.setenv(name, key := KEY.replace("-", "_") * 2)
    folder = write_run(tmp_path / "run", real_record, metrics_of([3, 2, 1]))
    config = make_config("tracking={wandb: online, mlflow: true}")
    with events.gathering_warnings() as warnings, tracked(config, folder):
        pass
    assert "MLflow is failing" in str(warnings) and "kept offline" in str(warnings)
    assert len(WandbRun(folder).points["train/loss"]) == 4
    assert key not in str(warnings)
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and key.encode() in p.read_bytes()]


def test_mlflow_without_an_address_is_refused_before_training(
    make_config, train_on_gloo, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(InputError, match="needs MLFLOW_TRACKING_URI"):
        train_on_gloo(make_config("tracking.mlflow=true"))
