"""How a run goes on after its files were deleted or damaged."""

import json
import os
import shutil

import pytest

from orchestrator import InputError
from tests.support import plain
from tests.support.accidents import (
    WEIGHTS,
    as_first_released,
    change_json,
    contents,
    cut,
    edit,
    flip_bit,
    zero_bytes,
)
from tests.support.cli import raysft
from tests.support.runs import assert_same_curves


@pytest.fixture
def unbroken(make_config, copy_of_run):
    return copy_of_run(make_config("name=unbroken"))


@pytest.mark.parametrize(
    ("name", "damage", "resumed"),
    [
        (f"checkpoints/step-000005/weights/{WEIGHTS}", flip_bit, 3),
        ("checkpoints/step-000005/optimizer/state.safetensors", zero_bytes, 3),
        ("checkpoints/step-000005/state.json", lambda p: change_json(p, _another_seed), 3),
        (f"checkpoints/step-000003/weights/{WEIGHTS}", zero_bytes, 5),
        ("checkpoints/step-000003", shutil.rmtree, 5),
        ("metrics.jsonl", zero_bytes, 5),
        ("metrics.jsonl", os.unlink, 5),
        (f"adapter/{WEIGHTS}", cut, 5),
        ("tokenizer/tokenizer.json", cut, 5),
    ],
)
def test_a_resume_ends_on_its_own_curve(
    make_config, copy_of_run, train_on_gloo, unbroken, name, damage, resumed
):
    damage(copy_of_run(make_config(), pause_at=5).folder / name)
    run = train_on_gloo(make_config())
    assert run.record["attempts"][-1]["from_step"] == resumed
    assert_same_curves(run.curves, unbroken.curves, 1e-6)
    assert run.record["checksums"]["tokenizer"] == unbroken.record["checksums"]["tokenizer"]
    assert plain.delivered_val_loss(run) == pytest.approx(run.record["best"]["val_loss"], abs=1e-4)


def _another_seed(state):
    state["seed"] += 1


def test_with_every_checkpoint_damaged_the_adapter_stays_until_it_is_matched(
    make_config, copy_of_run, train_on_gloo, unbroken
):
    first = copy_of_run(make_config(), pause_at=4)
    adapter = contents(first.folder / "adapter")
    for state in first.folder.glob("checkpoints/*/state.json"):
        cut(state)
    again = train_on_gloo(make_config(), pause_at=2)
    assert (again.record["last_step"], again.record["best"]) == (2, first.record["best"])
    assert contents(first.folder / "adapter") == adapter
    run = train_on_gloo(make_config())
    assert_same_curves(run.curves, unbroken.curves, 1e-6)
    assert run.record["best"] == unbroken.record["best"]


def test_without_checkpoints_an_unfinished_run_keeps_its_adapter(
    make_config, copy_of_run, train_on_gloo, tmp_path
):
    run = copy_of_run(make_config(), pause_at=4)
    shutil.rmtree(run.folder / "checkpoints")
    before = contents(run.folder)
    with pytest.raises(InputError, match=r"stopped at step 4 of 6.*move that folder out"):
        train_on_gloo(make_config())
    assert contents(run.folder) == before
    for content in ("{", '{"format": 1}', None):
        record = run.folder / "record.json"
        record.write_text(content) if content else record.unlink()
        with pytest.raises(InputError, match=r"damaged|is not a run"):
            train_on_gloo(make_config())
    record.write_text(json.dumps(run.record))
    shutil.move(run.folder / "adapter", tmp_path / "mine")
    assert train_on_gloo(make_config()).steps_with("loss") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("ending", ["completed", None])
def test_without_checkpoints_an_ended_run_goes_on_to_its_blind_test(
    make_config, copy_of_run, train_on_gloo, data_files, ending
):
    first = copy_of_run(make_config())
    change_json(first.folder / "record.json", lambda r: r.update(status="running", ending=ending))
    shutil.rmtree(first.folder / "checkpoints")
    adapter = contents(first.folder / "adapter")
    run = train_on_gloo(
        make_config(f"data.test={data_files['test']}", "blind_test.max_new_tokens=1")
    )
    assert (run.record["status"], run.record["best"]) == ("finished", first.record["best"])
    assert run.record["blind_test"] and run.metrics == first.metrics
    assert contents(run.folder / "adapter") == adapter


def test_a_run_without_checksums_resumes_and_loses_its_links(
    make_config, copy_of_run, train_on_gloo, unbroken, capsys
):
    run = as_first_released(copy_of_run(make_config(), pause_at=3))
    assert raysft(capsys, "export", run.folder).status == 0
    assert {file.stat().st_nlink for file in run.folder.glob("adapter/*")} == {1}
    run = train_on_gloo(make_config())
    assert run.record["attempts"][-1]["from_step"] == 3
    assert_same_curves(run.curves, unbroken.curves, 1e-6)

    run = as_first_released(copy_of_run(config := make_config("name=edited"), pause_at=3))
    edit(run.folder / "adapter" / WEIGHTS)
    os.utime(run.folder / "checkpoints/step-000003/state.json", (0, 0))
    assert_same_curves(train_on_gloo(config).curves, unbroken.curves, 1e-6)


def test_a_finished_runs_checkpoint_and_curve_are_mended(make_config, train_on_gloo):
    run = train_on_gloo(make_config("lora=null", "train.lr=1e-3"))
    before = contents(run.folder)
    zero_bytes(next(run.folder.glob("checkpoints/step-000006/weights/*.safetensors")))
    cut(run.folder / "metrics.jsonl")
    (run.folder / "model/config.json").unlink()
    train_on_gloo(make_config("lora=null", "train.lr=1e-3"))
    assert contents(run.folder) == before
