"""A run's life: what it keeps, how it fails, and how it goes on."""

import os
import threading

import pytest
from safetensors.torch import load_file, save_file

from orchestrator import InputError, RunFailed, events
from orchestrator.runs.folder import RunFolder
from orchestrator.workflows.train import train_run
from tests.support import gcs, plain
from tests.support.faulty import faulty_server
from tests.support.gloo import GlooPool
from tests.support.runs import Run, assert_same_curves
from tests.support.tiny import chat, make_model, read_jsonl, uneven_rows, write_jsonl

OVERFITS = [
    "train.lr=0.1",
    "train.steps=40",
    "train.eval_every=1",
    "train.schedule=constant",
    "train.patience=3",
]


def test_the_best_step_is_delivered_after_stopping_early(make_config, copy_of_run):
    run = copy_of_run(make_config(*OVERFITS))
    losses, best, last = run.curve("val_loss"), run.record["best"], run.record["last_step"]
    assert (run.record["status"], run.record["ending"]) == ("finished", "early_stopped")
    assert best == {"step": losses.index(min(losses)), "val_loss": min(losses)}
    assert 0 < best["step"] == last - 3
    assert RunFolder(run.folder).checkpoint_steps() == [best["step"], last - 1, last]
    assert plain.delivered_val_loss(run) == pytest.approx(best["val_loss"], abs=1e-4)
    suffixes = {path.suffix for path in (run.folder / "checkpoints").rglob("*") if path.is_file()}
    assert suffixes == {".json", ".safetensors"}


def test_patience_survives_a_resume(make_config, copy_of_run, train_on_gloo):
    unbroken = copy_of_run(make_config(*OVERFITS, "name=unbroken"))
    train_on_gloo(make_config(*OVERFITS), pause_at=unbroken.record["last_step"] - 1)
    assert train_on_gloo(make_config(*OVERFITS)).steps_with("loss") == unbroken.steps_with("loss")


@pytest.mark.parametrize("engine", ["ddp", "deepspeed", "fsdp"])
def test_a_nan_names_the_step_and_rows_and_keeps_the_best(
    make_config, train_on_gloo, tmp_path, engine
):
    folder = make_model(tmp_path / "model", "llama")
    weights = load_file(folder / "model.safetensors")
    token = plain.AutoTokenizer.from_pretrained(folder).encode("%")[0]
    weights["model.embed_tokens.weight"][token] = float("nan")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    rows = uneven_rows(17, 17)
    rows[poisoned := plain.rows_of_step(4, 17, 4, 42)[0]] = chat("%", "disk")
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    config = make_config(
        f"model.path={folder}", f"data.train={data}", f"parallel={{engine: {engine}, workers: 2}}"
    )
    with pytest.raises(
        RunFailed, match=rf"NaN or infinite at step 4.*rows.jsonl:{poisoned + 1}\b.*train.lr"
    ):
        train_on_gloo(config)
    run = Run(config.output / "run")
    assert (run.record["status"], run.record["best"]["step"]) == ("failed", 3)
    assert "step 4" in run.record["error"]["message"]
    assert run.steps_with("loss") == [1, 2, 3]
    assert plain.delivered_val_loss(run) == pytest.approx(run.record["best"]["val_loss"], abs=1e-4)


def test_a_finished_run_says_so_and_stays_as_it_is(
    make_config, copy_of_run, train_on_gloo, capsys, data_files
):
    first = copy_of_run(make_config())
    second = train_on_gloo(make_config("parallel.workers=2", f"data.test={data_files['test']}"))
    said = capsys.readouterr().out
    assert "has already finished" in said
    assert "not repeated for the changed data.test" in said
    assert (second.record, second.metrics) == (first.record, first.metrics)


def test_damage_costs_steps_and_never_the_result(make_config, copy_of_run, train_on_gloo):
    run = copy_of_run(config := make_config(), pause_at=5)
    next((run.folder / "checkpoints/step-000005/optimizer").glob("*.safetensors")).write_bytes(
        b"cut"
    )
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "lo')
    run = train_on_gloo(config)
    assert run.record["attempts"][-1]["from_step"] == 3
    assert any("step 5" in warning and "damaged" in warning for warning in run.record["warnings"])
    assert_same_curves(run.curves, plain.train(config, {"target_modules": "all-linear"}))


def test_folders_that_are_not_ours_to_write(make_config, train_on_gloo):
    config = make_config()
    with (
        RunFolder(config.output / "run").locked(),
        pytest.raises(InputError, match="Another raysft"),
    ):
        train_on_gloo(config)
    (config.output / "run" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        train_on_gloo(config)
    (config.output / "run" / "record.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer raysft"):
        train_on_gloo(config)


def test_a_worker_that_cannot_see_the_output_says_so_before_loading(
    make_config, train_on_gloo, monkeypatch
):
    monkeypatch.setattr("orchestrator.training.attempt.store_tokens", lambda *_: None)
    with pytest.raises(RunFailed, match=r"output: the node .* cannot see .* every node mounts"):
        train_on_gloo(make_config())


def test_missing_weights_are_never_left_random(make_config, train_on_gloo, tmp_path):
    folder = make_model(tmp_path / "model", "llama")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(RunFailed, match="lacks 1 of the model's weights"):
        train_on_gloo(make_config(f"model.path={folder}"))
    # No step was taken, so the same name is free for the mended config.
    assert train_on_gloo(make_config()).record["status"] == "finished"


def test_a_failed_blind_test_delivers_the_adapter_and_is_taken_again(
    make_config, train_on_gloo, tmp_path, data_files
):
    (scorer := tmp_path / "scorer.py").write_text("def score(answer, row): return 1 / 0")
    blind = [
        f"data.test={data_files['test']}",
        f"blind_test={{scorer: '{scorer}:score', max_new_tokens: 3}}",
    ]
    with pytest.raises(RunFailed, match=r"scorer failed on .*test.jsonl:1: ZeroDivisionError"):
        train_on_gloo(config := make_config(*blind))
    failed = Run(config.output / "run")
    assert failed.record["error"]["stage"] == "blind_test"
    assert (failed.folder / "adapter" / "adapter_model.safetensors").is_file()
    assert len(failed.predictions) == 5

    scorer.write_text("def score(answer, row): return {'turns': len(row['messages'])}")
    run = train_on_gloo(config)
    turns = [len(row["messages"]) for row in read_jsonl(data_files["test"])]
    assert run.metrics == failed.metrics
    assert run.record["blind_test"]["adapter"]["scorer.turns"] == sum(turns) / 5
    assert run.record["blind_test"]["base"]["cut_off"] == 1


def test_warnings_reach_the_record_from_before_it_exists_and_from_threads(
    make_config, train_on_gloo
):
    class Watched(GlooPool):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.watcher = threading.Thread(target=events.bound(events.warn), args=["A node left."])

        def start(self, *layouts):
            self.watcher.start()
            self.watcher.join()
            super().start(*layouts)

    config = make_config("sweep.space={seed: [1, 2]}")
    warnings = train_on_gloo(config, pause_at=1, new_pool=Watched).record["warnings"]
    assert warnings[0].startswith("`train` ignores the `sweep` section")
    assert warnings.count("A node left.") == 1


def test_a_run_on_a_store_is_shown_by_its_uri(make_config, monkeypatch, capsys):
    monkeypatch.setattr("orchestrator.runs.lease.LEASE_SECONDS", 3.0)
    config = make_config("output=gs://bucket/runs", "train.steps=1", "train.warmup=0")
    with faulty_server(gcs.Gcs()) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
        train_run(config, GlooPool, report=lambda folder: events.say(f"Report: {folder}"))
    said = capsys.readouterr().out
    assert "Report: gs://bucket/runs/run\n" in said
    assert said.endswith(": gs://bucket/runs/run/adapter\n")
    assert os.environ["RAYSFT_CACHE"] not in said
