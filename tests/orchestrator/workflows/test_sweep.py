"""Sweeps on real Ray Tune and Ray Train, on one cluster of logical GPUs."""

import json
from collections import Counter

import pytest

from orchestrator import InputError, RunFailed, load_config, sweep, train
from orchestrator.runs.names import TRAIN_TOKENS
from orchestrator.tuning.sweep_state import Ledger
from tests.support import plain
from tests.support.cli import write_config
from tests.support.clusters import assert_nothing_left, ray_cluster
from tests.support.processes import Command
from tests.support.releases import SWEEP, unpack_release
from tests.support.runs import Run, assert_same_curves

ALL_LINEAR = {"target_modules": "all-linear"}
SCHEDULE = ["train.steps=9", "train.eval_every=3", "train.patience=null"]
GRID = "sweep.space={train.lr: [3e-4, 1e-2, 3e-3], lora.rank: [2, 4]}"


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster() as nodes:
        nodes.add(1, size="small")
        nodes.add(2, size="large")
        yield nodes


def trial_runs(config, summary):
    return [Run(config.output / config.name / trial["folder"]) for trial in summary["trials"]]


def assert_as_if_alone(run):
    alone = plain.train(load_config(run.record["config"]), ALL_LINEAR)
    assert_same_curves(run.curves, alone)


def test_one_slot_stops_four_trials_and_spoils_none(
    nodes, make_config, data_files, train_on_gloo, monkeypatch
):
    blind = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=3"]
    config = make_config(*SCHEDULE, GRID, *blind, "parallel.labels={size: small}")
    summary = sweep(config)
    assert_nothing_left()
    trials, runs = summary["trials"], trial_runs(config, summary)
    assert Counter((t["status"], t["steps"]) for t in trials) == {
        ("pruned", 3): 4,
        ("completed", 9): 2,
    }
    assert (summary["steps_run"], summary["steps_unpruned"]) == (30, 54)
    by_rung = sorted(trials, key=lambda trial: trial["rung_losses"][0])
    assert [trial["status"] for trial in by_rung[:2]] == ["completed"] * 2
    assert summary["best"] == min(trials, key=lambda trial: trial["best_val_loss"])
    assert sum(run.metrics[0]["val_seconds"] > 0 for run in runs) == 1
    assert len({run.record["hardware"][0]["group"] for run in runs}) == 1
    assert [run.record["blind_test"] for run in runs] == [None] * 6
    for trial in by_rung[:2]:
        assert_as_if_alone(runs[trial["number"] - 1])

    winner = Run(config.output / "run")
    assert json.loads((winner.folder / "sweep.json").read_text()) == {
        **summary,
        "seconds": pytest.approx(summary["seconds"], abs=5),
    }
    assert (winner.record["status"], len(winner.predictions)) == ("finished", 5)
    assert (winner.folder / TRAIN_TOKENS).is_file()
    assert plain.delivered_val_loss(winner) == pytest.approx(
        summary["best"]["best_val_loss"], abs=1e-4
    )
    assert sweep(config)["trials"] == trials
    with pytest.raises(InputError, match=r"would change: sweep\.space"):
        sweep(config, ["sweep.space.lora.rank=[8]"])
    with pytest.raises(InputError, match="holds a sweep"):
        train(config)
    assert_same_curves(
        train_on_gloo(load_config(winner.folder / "best.yaml")).curves, winner.curves
    )


def test_two_slots_outlive_a_diverging_trial_under_asha(nodes, make_config):
    space = "sweep={space: {train.lr: [1e30, 1e-2, 1e-5, 3e-3, 2e-5, 3e-5]}, scheduler: asha, concurrent: 2}"
    # Long enough for the second group to be in place before the first has done all the work.
    config = make_config(
        space, "train.steps=600", "train.eval_every=100", "parallel.labels={size: large}"
    )
    summary = sweep(config)
    assert_nothing_left()
    statuses = [trial["status"] for trial in summary["trials"]]
    assert (statuses[0], "pruned" in statuses, summary["status"]) == ("diverged", True, "finished")
    assert "NaN or infinite" in summary["trials"][0]["error"]
    assert summary["best"]["params"]["train.lr"] in (1e-2, 3e-3)
    assert len({run.record["hardware"][0]["group"] for run in trial_runs(config, summary)}) == 2


def test_optuna_trials_on_two_workers_under_zero_3(nodes, make_config):
    pytest.importorskip("deepspeed")
    space = "{train.lr: {loguniform: [3e-3, 2e-2]}, lora.rank: [2, 4]}"
    config = make_config(
        *SCHEDULE,
        f"sweep={{space: {space}, search: optuna, trials: 5, alpha_per_rank: 3}}",
        "parallel={engine: deepspeed, zero: 3, workers: 2, labels: {size: large}}",
    )
    summary = sweep(config)
    assert_nothing_left()
    assert len({trial["params"]["train.lr"] for trial in summary["trials"]}) == 5
    finished = [run for run in trial_runs(config, summary) if run.record["status"] == "finished"]
    assert len(finished) == 2
    for run in finished:
        assert run.record["config"]["lora"]["alpha"] == 3 * run.record["config"]["lora"]["rank"]
        assert_as_if_alone(run)


def test_megatron_trials_get_fresh_workers(nodes, make_config):
    pytest.importorskip("swift")
    config = make_config(
        *SCHEDULE,
        "sweep.space={train.lr: [1e-4, 3e-3]}",
        "parallel={engine: megatron, labels: {size: small}}",
        kind="qwen3_moe",
    )
    summary = sweep(config)
    assert_nothing_left()
    assert [(t["status"], t["steps"]) for t in summary["trials"]] == [
        ("pruned", 3),
        ("completed", 9),
    ]
    winner = Run(config.output / "run")
    assert winner.steps_with("loss") == list(range(1, 10))
    assert plain.delivered_val_loss(winner) == pytest.approx(
        summary["best"]["best_val_loss"], abs=1e-4
    )


def test_a_killed_driver_and_a_lost_node_cost_no_finished_work(nodes, make_config, tmp_path):
    spot = nodes.add(1, size="spot")
    config = make_config(*SCHEDULE, GRID, "parallel.labels={size: spot}")
    path, folder = write_config(config, tmp_path / "c.yaml"), config.output / "run"
    with Command("sweep", path, folder=tmp_path) as command:
        command.wait_until((folder / "trials/003/checkpoints/step-000000").exists)
        command.process.kill()
    assert_nothing_left()
    before = [Run(folder / "trials" / name).metrics for name in ("001", "002")]

    with Command("sweep", path, folder=tmp_path) as command:
        command.wait_until((folder / "trials/005/checkpoints/step-000000").exists)
        nodes.remove(spot)
        nodes.add(1, size="spot")
        assert command.finish() == 0
    assert_nothing_left()
    assert "Traceback" not in command.output
    summary = json.loads((folder / "sweep.json").read_text())
    runs = trial_runs(config, summary)
    assert [run.metrics[: len(lines)] for run, lines in zip(runs, before, strict=False)] == before
    assert Counter(trial["status"] for trial in summary["trials"]) == {"pruned": 4, "completed": 2}
    assert len({run.record["hardware"][0]["node"] for run in runs}) == 2

    # The winner that halving must find, by the plain loop's losses.
    alone = [plain.train(load_config(run.record["config"]), ALL_LINEAR)["val_loss"] for run in runs]
    finalists = sorted(alone, key=lambda losses: losses[1])[:2]
    assert summary["best"]["number"] == 1 + alone.index(min(finalists, key=min))


def test_a_time_budget_delivers_the_best_so_far(nodes, make_config, monkeypatch):
    def seconds(ledger):
        """The hour is over as soon as there is something to deliver."""
        return 7200.0 * any(trial.best_step for trial in ledger.trials)

    monkeypatch.setattr(Ledger, "seconds", property(seconds))
    endless = ["train.steps=1000000", "train.eval_every=5", "train.patience=null", "train.warmup=0"]
    summary = sweep(
        config := make_config(*endless, GRID, "parallel.labels={size: small}", "sweep.minutes=60")
    )
    assert_nothing_left()
    assert {trial["status"] for trial in summary["trials"]} == {"out_of_time"}
    assert "sweep.minutes cut" in summary["warnings"][-1]
    winner = Run(config.output / "run")
    assert plain.delivered_val_loss(winner) == pytest.approx(
        summary["best"]["best_val_loss"], abs=1e-4
    )


def test_a_sweep_that_the_first_release_left_goes_on_to_its_own_curves(nodes, tmp_path):
    stored = unpack_release(tmp_path)
    keys = {"name": "interrupted-sweep", "parallel.labels": {"size": "small"}, **SWEEP}
    assert sweep(stored / "job.yaml", keys)["best"]["number"] == 2
    for trial in ("trials/001", "trials/002"):
        resumed, unbroken = (
            Run(stored / "runs" / name / trial) for name in ("interrupted-sweep", "finished-sweep")
        )
        assert_same_curves(resumed.curves, unbroken.curves)


@pytest.mark.parametrize(
    "keys",
    [
        ["sweep.space={seed: [1, 2]}", "data.validation=null"],
        ["sweep.space={data.train_on: [all, last]}"],
    ],
)
def test_losses_over_different_tokens_are_not_compared(nodes, make_config, keys):
    with pytest.raises(InputError, match="changes the tokens that validation scores"):
        sweep(make_config(*keys))


def test_a_sweep_in_which_nothing_was_learnt_has_no_winner(nodes, make_config):
    config = make_config("sweep.space={train.lr: [0]}", "parallel.labels={size: small}")
    for _ in range(2):
        with pytest.raises(RunFailed, match="No trial lowered the validation loss"):
            sweep(config)
    assert not (config.output / "run" / "adapter").exists()
