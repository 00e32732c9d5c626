"""Sweeps on real Ray Tune. The workers are gloo's, except where a test is about Ray's own."""

import json
import os
import shutil
import signal
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import ray
import torch
from ray.tune.stopper import TimeoutStopper
from scipy.stats import ttest_rel

from orchestrator import InputError, RunFailed, events, load_config, sweep, train
from orchestrator.errors import WorkersLost
from orchestrator.pool.failures import WorkerOutOfMemory
from orchestrator.runs.copies import local_run
from orchestrator.runs.names import TRAIN_TOKENS
from orchestrator.tuning.events import SearchEnded, SweepChanged
from orchestrator.tuning.scheduler import SweepScheduler
from orchestrator.tuning.space import Space
from orchestrator.workflows.sweep import run_sweep
from tests.support import pairs, plain, s3
from tests.support.cli import write_config
from tests.support.clusters import assert_nothing_left, ray_cluster
from tests.support.gloo import GlooPool
from tests.support.processes import Command
from tests.support.releases import SWEEP, unpack_release
from tests.support.runs import Run, assert_same_curves
from tests.support.tiny import uneven_rows, write_jsonl
from trainers.batching.tokens import TokenFile
from trainers.job import SharedJob, TrainJob, members_of

ALL_LINEAR = {"target_modules": "all-linear"}
SCHEDULE = ["train.steps=9", "train.eval_every=3", "train.patience=null"]
GRID = "sweep.space={train.lr: [3e-4, 1e-2], lora.rank: [2, 4]}"
SECRET = "planted-env-secret"


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster() as nodes:
        yield nodes


@pytest.fixture
def sweep_on_gloo(nodes):
    """One group at a time. `before_job` may raise, and `starts` counts the groups."""

    def run(config, before_job=lambda job: None):
        class OneNode(GlooPool):
            ready = False

            def cpu_nodes(self, layout):
                return 1

            def free_groups(self, layout):
                return 0

            def sibling(self, config, model, groups):
                return OneNode(config, model)

            def start(self, layout, wanted=None):
                run.starts += not self.ready
                super().start(layout)
                self.ready = True

            def pause(self):
                """These jobs end soon enough by themselves."""

            def run(self, job, *rest):
                self.ready = False
                before_job(job)
                outcome = super().run(job, *rest)
                self.ready = True
                return outcome

        return run_sweep(Space(config), OneNode, report=None).document()

    run.starts = 0
    return run


def trial_runs(config, summary):
    return [Run(config.output / config.name / trial["folder"]) for trial in summary["trials"]]


def assert_as_if_alone(run):
    alone = plain.train(load_config(run.record["config"]), ALL_LINEAR)
    assert_same_curves(run.curves, alone)


def assert_delivered(summary, winner):
    best = summary["best"]["best_val_loss"]
    assert plain.delivered_val_loss(winner) == pytest.approx(best, abs=1e-4)


def test_a_grid_shares_its_passes_is_extended_and_spoils_no_trial(
    sweep_on_gloo, make_config, data_files, train_on_gloo, monkeypatch, tmp_path
):
    rows = write_jsonl(tmp_path / "validation.jsonl", uneven_rows(60, 3))
    data = [f"data.test={data_files['test']}", f"data.validation={rows}"]
    others = ["blind_test.max_new_tokens=3", f"env.DB_PWD={SECRET}", "tracking.project='None'"]
    config = make_config(*SCHEDULE, "train.eval_every=5", GRID, *data, *others)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    reports, files, jobs, on_result = {}, {}, [], SweepScheduler.on_trial_result

    def overhear(self, controller, trial, result):
        reports[str(trial.config), result["step"]] = result["val_loss"]
        if actor := trial.temporary_state.ray_actor:
            shown = actor.__ray_call__.remote(lambda _: repr(ray.get_runtime_context().runtime_env))
            files[Path("the trial's runtime environment")] = ray.get(shown).encode()
        return on_result(self, controller, trial, result)

    def read_files(event):
        if isinstance(event, SearchEnded):  # Tune's own are in the staging folder until the end.
            session = Path(ray.get_runtime_context().get_temp_dir(), "session_latest")
            for path in filter(Path.is_file, (*config.output.rglob("*"), *session.rglob("*"))):
                files[path] = path.read_bytes()

    monkeypatch.setattr(SweepScheduler, "on_trial_result", overhear)
    with events.listening(read_files):
        summary = sweep_on_gloo(config, jobs.append)
    assert_nothing_left()
    trials, runs = summary["trials"], trial_runs(config, summary)
    assert Counter((t["status"], t["steps"]) for t in trials) == {
        ("pruned", 3): 3,
        ("completed", 9): 1,
    }
    assert all(reports[str(trial["params"]), 3] == trial["rung_losses"][0] for trial in trials)
    assert [(job.until_step, job.rung_rows) for job in jobs[0].members] == [(3, range(24))] * 4
    assert any(path.name.startswith("experiment_state") for path in files)
    assert b"env_vars" in files[Path("the trial's runtime environment")]
    assert [path for path, content in files.items() if SECRET.encode() in content] == []
    assert (summary["steps_run"], summary["steps_unpruned"], summary["together"]) == (18, 36, 4)
    assert summary["best"] == min(trials, key=lambda trial: trial["best_val_loss"])
    assert sum(run.metrics[0]["val_seconds"] > 0 for run in runs) == sweep_on_gloo.starts == 1
    assert [run.record["blind_test"] for run in runs] == [None] * 4

    winner = Run(config.output / "run")
    stored = json.loads((winner.folder / "sweep.json").read_text())
    assert stored == summary | {"seconds": stored["seconds"]}
    assert (winner.record["status"], len(winner.predictions)) == ("finished", 5)
    assert (winner.folder / TRAIN_TOKENS).is_file() and "trial" not in winner.record
    assert_delivered(summary, winner)
    assert sweep(config)["trials"] == trials
    with pytest.raises(InputError, match=r"sweep\.space no longer has lora\.rank=2"):
        sweep(config, ["sweep.space.lora.rank=[8]"])
    with pytest.raises(InputError, match="holds a sweep"):
        train(config)
    again = load_config(winner.folder / "best.yaml")
    assert again.tracking.project == "None"
    assert_same_curves(train_on_gloo(again).curves, winner.curves)

    # Two poor points make room for a second survivor.
    before = [run.metrics for run in runs]
    extended = sweep_on_gloo(load_config(config, ["sweep.space.train.lr=[3e-4, 1e-2, 1e-5]"]))
    runs = trial_runs(config, extended)
    assert [run.metrics[: len(old)] for run, old in zip(runs, before, strict=False)] == before
    assert [trial["steps"] for trial in extended["trials"]] == [3, 3, 9, 9, 3, 3]
    for run in runs[2:4]:
        assert_as_if_alone(run)
    assert_delivered(extended, Run(winner.folder))
    assert_ties_are_scipys(config, extended)


def assert_ties_are_scipys(config, summary):
    file = TokenFile(config.output / config.name / "tokens/validation.arrow")
    sequences = (file.sequence(index) for index in range(file.rows))
    rows = [
        (ids := torch.tensor(s.input_ids).long(), ids.where(torch.tensor(s.labelled), -100))
        for s in sequences
    ]
    losses = {
        trial["number"]: [
            (plain.mean_loss(model, [row]) * (row[1] != -100).sum()).item() for row in rows
        ]
        for trial, run in zip(summary["trials"], trial_runs(config, summary), strict=True)
        if trial["best_step"] and (model := plain.delivered_model(run))
    }
    best = losses.pop(summary["best"]["number"])
    assert losses
    assert set(summary["tied"]) == {n for n in losses if ttest_rel(losses[n], best).pvalue >= 0.05}


def test_without_a_space_it_widens_the_rates_and_then_tries_ranks(
    sweep_on_gloo, make_config, capsys
):
    config = make_config(*SCHEDULE, "train.steps=18", "train.eval_every=6")
    summary = sweep_on_gloo(config)
    points = [tuple(trial["params"].values()) for trial in summary["trials"]]
    assert points[:5] == [(rate, 32) for rate in (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)]
    assert (summary["best"]["params"]["train.lr"], 2) in points and not summary["hints"]
    assert {trial["status"] for trial in summary["trials"]} == {"completed", "pruned"}
    assert_as_if_alone(Run(config.output / "run"))
    assert sweep(config)["trials"] == summary["trials"]


def test_asha_outlives_divergence_a_lack_of_memory_and_lost_workers(
    sweep_on_gloo, make_config, data_files, capsys
):
    space = (
        "sweep={space: {train.lr: [1e30, 1e-2, 1e-5, 3e-3, 2e-5]}, scheduler: asha, together: 2}"
    )
    blind = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=2"]
    config = make_config(*SCHEDULE, space, *blind)
    faults = {
        "shared": [WorkersLost("A node left."), WorkerOutOfMemory("No room for two.")],
        "run-002": [WorkerOutOfMemory("No room.")],
        "run-005": [RunFailed("A kernel is broken.")],
        "blind test": [WorkersLost("A node left.")],
    }

    def fail(job):
        name = {TrainJob: getattr(job, "label", ""), SharedJob: "shared"}.get(
            type(job), "blind test"
        )
        assert name != "shared" or (faults[name] and len(members_of(job)) == 2)
        if faults.get(name):
            raise faults[name].pop(0)

    summary = sweep_on_gloo(config, fail)
    assert_nothing_left()
    trials, runs = summary["trials"], trial_runs(config, summary)
    statuses = [trial["status"] for trial in trials]
    assert statuses[:3] + statuses[4:] == ["diverged", "completed", "pruned", "failed"]
    assert "NaN or infinite" in trials[0]["error"]
    assert trials[4]["error"] == "A kernel is broken."
    for text in ("1 of 5 trials failed", "2 trials failed together, so each has its own passes"):
        assert any(text in warning for warning in summary["warnings"])
    assert {run.record["plan"]["micro_batch"] for run in runs[1:]} == {2}
    assert [len(run.record["out_of_memory"]) for run in runs] == [0, 1, 0, 0, 0]
    assert "will be tried again. A node left." in capsys.readouterr().out
    assert_as_if_alone(runs[1])
    assert summary["best"]["params"]["train.lr"] in (1e-2, 3e-3)
    assert not any(faults.values()) and len(Run(config.output / "run").predictions) == 5


def test_optuna_trials_on_two_workers_under_zero_3(sweep_on_gloo, make_config):
    pytest.importorskip("deepspeed")
    space = "{train.lr: {loguniform: [3e-3, 2e-2]}, lora.rank: [2, 4]}"
    config = make_config(
        *SCHEDULE,
        f"sweep={{space: {space}, search: optuna, trials: 5, alpha_per_rank: 3}}",
        "parallel={engine: deepspeed, zero: 3, workers: 2}",
    )
    summary = sweep_on_gloo(config)
    assert len({trial["params"]["train.lr"] for trial in summary["trials"]}) == 5
    finished = [run for run in trial_runs(config, summary) if run.record["status"] == "finished"]
    assert (len(finished), summary["together"]) == (2, 3)
    for run in finished:
        assert run.record["config"]["lora"]["alpha"] == 3 * run.record["config"]["lora"]["rank"]
        assert_as_if_alone(run)


def test_a_sweep_that_the_first_release_left_goes_on_to_its_own_curves(sweep_on_gloo, tmp_path):
    stored = unpack_release(tmp_path)
    config = load_config(stored / "job.yaml", {"name": "interrupted-sweep", **SWEEP})
    assert sweep_on_gloo(config)["best"]["number"] == 2
    for trial in ("trials/001", "trials/002"):
        resumed, unbroken = (
            Run(stored / "runs" / name / trial) for name in ("interrupted-sweep", "finished-sweep")
        )
        assert_same_curves(resumed.curves, unbroken.curves)

    before = [Run(stored / "runs/finished-sweep/trials" / name).metrics for name in ("001", "002")]
    config = load_config(
        config, {"name": "finished-sweep", "sweep.space": {"train.lr": [1e-3, 3e-3, 2e-3]}}
    )
    summary = sweep_on_gloo(config)
    assert [run.metrics for run in trial_runs(config, summary)[:2]] == before
    assert [trial["status"] for trial in summary["trials"]] == ["completed"] * 3
    assert not (config.output / config.name / "set-aside").exists()
    assert_ties_are_scipys(config, summary)


def test_a_trial_that_was_pruned_as_the_first_release_did_it_comes_back(sweep_on_gloo, make_config):
    """That release removed its checkpoints, and kept neither rows' losses nor the rungs' steps."""
    config = make_config(*SCHEDULE, "sweep.space={train.lr: [1e-2, 3e-3]}")
    stored, folder = sweep_on_gloo(config), config.output / "run"
    assert [trial.pop("rung_steps") for trial in stored["trials"]] == [[3, 9], [3]]
    del stored["averages"], stored["rung_schedule"]
    (folder / "sweep.json").write_text(json.dumps(stored))
    for gone in (folder / "trials/002/checkpoints", *folder.glob("trials/*/row_losses")):
        shutil.rmtree(gone)
    summary = sweep_on_gloo(
        load_config(config, ["sweep.space.train.lr=[1e-2, 3e-3, 1e-5, 2e-5, 3e-5]"])
    )
    assert [trial["steps"] for trial in summary["trials"]] == [9, 9, 3, 3, 3]
    assert_as_if_alone(trial_runs(config, summary)[1])
    assert_ties_are_scipys(config, summary)


@pytest.mark.parametrize(
    "keys",
    [
        ["sweep.space={seed: [1, 2]}", "data.validation=null"],
        ["sweep.space={data.train_on: [all, last]}"],
    ],
)
def test_losses_over_different_tokens_are_not_compared(make_config, keys):
    with pytest.raises(InputError, match="changes the tokens that validation scores"):
        sweep(make_config(*keys))


def test_ctrl_c_waits_for_the_trial_and_nothing_learnt_gives_no_winner(sweep_on_gloo, make_config):
    config = make_config("sweep.space={train.lr: [0]}")
    with pytest.raises(KeyboardInterrupt):
        sweep_on_gloo(config, lambda _job: os.kill(os.getpid(), signal.SIGINT))
    assert_nothing_left()
    stored = json.loads((config.output / "run/sweep.json").read_text())
    assert (stored["status"], stored["steps_run"]) == ("interrupted", 6)
    for _ in range(2):
        with pytest.raises(RunFailed, match="No trial lowered the validation loss"):
            sweep_on_gloo(config)
    assert sweep_on_gloo.starts == 1
    assert not (config.output / "run" / "adapter").exists()


def process_of_a_running_trial():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            paths = process.open_files() if process.name().startswith("ray::") else ()
            if any(Path(file.path).match("trials/*/.lock") for file in paths):
                return process
    return None


def test_two_groups_a_lost_node_and_a_killed_driver_cost_no_finished_work(
    nodes, sweep_on_gloo, make_config, tmp_path
):
    for _ in range(2):
        nodes.add(1, kind="spot")
    config = make_config(
        *SCHEDULE,
        GRID,
        "sweep.space.lora.rank=[2, 4, 8]",
        "parallel.labels={kind: spot}",
        "sweep.concurrent=4",
        "sweep.together=2",
    )
    folder = config.output / "run"

    def nodes_used():
        records = [json.loads(file.read_text()) for file in folder.glob("trials/*/record.json")]
        return {
            record["name"]: record["hardware"][0]["node"] for record in records if record["best"]
        }

    with Command("sweep", write_config(config, tmp_path / "c.yaml"), folder=tmp_path) as command:
        # It keeps its group meanwhile, so the next two trials can run only on a second one.
        (held := command.wait_until(process_of_a_running_trial)).suspend()
        lost = command.wait_until(lambda: nodes_used().get("004"))
        nodes.remove(nodes.by_id[lost])
        command.wait_until(lambda: "will be tried again" in command.output)
        held.resume()
        command.wait_until(lambda: len(nodes_used()) >= 5)
        command.process.kill()
    assert_nothing_left()
    nodes.remove(nodes.by_id[nodes_used()["001"]])
    assert "Traceback" not in command.output and nodes_used()["001"] != lost
    before = {
        trial["number"]: Run(folder / trial["folder"]).metrics
        for trial in json.loads((folder / "sweep.json").read_text())["trials"]
        if trial["rung_losses"]
    }

    runs = trial_runs(config, summary := sweep_on_gloo(config))
    assert len(before) >= 2
    assert {n: runs[n - 1].metrics[: len(lines)] for n, lines in before.items()} == before
    assert Counter(trial["status"] for trial in summary["trials"]) == {"pruned": 4, "completed": 2}
    alone = [plain.train(load_config(run.record["config"]), ALL_LINEAR) for run in runs]
    for run, curves in zip(runs, alone, strict=True):
        assert run.curve("loss") == pytest.approx(
            curves["loss"][: run.record["last_step"]], abs=1e-4
        )
    # Of the two that halving must keep, the better by the plain loop's losses.
    losses = [curves["val_loss"] for curves in alone]
    by_rung = sorted(summary["trials"], key=lambda trial: trial["rung_losses"][0])
    finalists = [losses[trial["number"] - 1] for trial in by_rung[:2]]
    assert summary["best"]["number"] == 1 + losses.index(min(finalists, key=min))


def test_a_time_budget_delivers_the_best_so_far_to_a_store(
    nodes, make_config, data_files, tmp_path, monkeypatch, capfd
):
    """To a folder, where no store is installed."""
    endless = ["train.steps=1000000", "train.eval_every=5", "train.patience=null", "train.warmup=0"]
    blind = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=2"]
    budgets, best_steps = set(), [None]

    def stop_all(stopper):
        """The hour is over as soon as there is something to deliver."""
        budgets.add(stopper._timeout_seconds)
        return bool(best_steps[-1])

    def watch(event):
        if isinstance(event, SweepChanged):
            best_steps.append(event.state.trials[0].best_step)

    monkeypatch.setattr(TimeoutStopper, "stop_all", stop_all)
    with s3.s3_server(tmp_path) if s3.WEED else nullcontext(), events.listening(watch):
        with monkeypatch.context() as node:
            node.setenv("RAYSFT_CACHE", str(tmp_path / "node"))
            nodes.add(1, **{"ray.io/accelerator-type": "H100"})
        output = "s3://bucket/runs" if s3.WEED else tmp_path
        place = [f"output={output}", "parallel.accelerator=H100"]
        config = make_config(
            *endless,
            *blind,
            *place,
            GRID,
            "sweep.minutes=60",
            "sweep.concurrent=2",
            "sweep.together=2",
        )
        summary = run_sweep(Space(config)).document()
        winner = Run(local_run(f"{output}/run"))
    assert_nothing_left()
    assert 1800 < min(budgets) <= 3600
    assert {trial["status"] for trial in summary["trials"]} == {"out_of_time"}
    assert any("sweep.minutes cut 4" in warning for warning in summary["warnings"])
    assert "Unhandled error" not in capfd.readouterr().err
    assert [attempt["status"] for attempt in winner.record["attempts"]] == ["paused"]
    assert (2 * winner.record["last_step"], len(winner.predictions)) == (summary["steps_run"], 5)
    assert (winner.folder / "report.html").is_file()
    assert_delivered(summary, winner)


@pytest.mark.slow
def test_megatron_trials_get_fresh_workers(nodes, make_config):
    pytest.importorskip("swift")
    nodes.add(1, kind="megatron")
    config = make_config(
        *SCHEDULE,
        "sweep.space={train.lr: [1e-4, 3e-3]}",
        "parallel={engine: megatron, labels: {kind: megatron}}",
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
    assert_delivered(summary, winner)


def test_a_scorer_chooses_among_the_finalists_without_seeing_the_test(
    sweep_on_gloo, make_config, data_files, tmp_path
):
    keys = [*SCHEDULE, "sweep={prune: false, space: {train.lr: [1e-4, 2e-2]}, rank_by: chrf}"]
    keys += [f"data.test={data_files['test']}", "blind_test.max_new_tokens=6"]
    with pytest.raises(InputError, match=r"no score named tool_call. They give .*chrf"):
        sweep_on_gloo(make_config(*keys, "sweep.rank_by=tool_call"))
    assert sweep_on_gloo.starts == 0

    # It prefers whoever is asked last, which is the trial with the higher loss.
    (scorer := tmp_path / "later.py").write_text(
        "import time\ndef score(answer, row):\n    return time.monotonic()\n"
    )
    config = make_config(*keys, "sweep.rank_by=scorer.score", f"blind_test.scorer={scorer}:score")
    summary = sweep_on_gloo(config)
    lower, higher = sorted(summary["trials"], key=lambda trial: trial["best_val_loss"])
    assert lower["score"] < higher["score"] and summary["best"] == higher
    assert_delivered(summary, Run(config.output / "run"))


def test_a_sweep_of_beta_from_an_adapter_goes_by_the_pairs_that_are_ranked_wrong(
    sweep_on_gloo, make_config, copy_of_run, pair_data
):
    first = copy_of_run(make_config("name=first"))
    space = "sweep={prune: false, space: {train.beta: [0.02, 1], train.lr: [3e-4, 1e-3]}}"
    keys = ["lora={}", f"model.adapter={first.folder}", "train.objective=dpo", space]
    summary = sweep_on_gloo(config := make_config(*pair_data, *keys))
    wrong = []
    for trial, run in zip(summary["trials"], trial_runs(config, summary), strict=True):
        expected = pairs.plain_curves(load_config(run.record["config"]))
        assert run.curves["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
        shares = dict(
            zip(run.steps_with("val_loss"), run.curve("val_reward_accuracy"), strict=True)
        )
        wrong.append(1 - shares[trial["best_step"]])
        assert trial["rung_losses"][-1] == pytest.approx(wrong[-1])
    assert summary["best"]["ranking_error"] == min(wrong) and summary["together"] == 2
    assert (config.output / "run/start").is_dir()
