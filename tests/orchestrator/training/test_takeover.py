"""Which configs go on with the run in a folder."""

import shutil

import pytest

from orchestrator import InputError
from tests.support import plain
from tests.support.runs import Run, assert_same_curves
from tests.support.tiny import uneven_rows, write_jsonl


def test_a_config_that_changes_the_result_is_refused_by_key(
    make_config, copy_of_run, train_on_gloo, tmp_path, tiny_model
):
    before = copy_of_run(make_config(), pause_at=3)
    other = write_jsonl(tmp_path / "other.jsonl", uneven_rows(17, 1))
    changes = [
        "train.lr=0.1",
        "seed=1",
        "lora.rank=2",
        "lora=null",
        "train.steps=9",
        "data.max_length=99",
    ]
    for change in [*changes, f"data.train={other}", f"model.path={tiny_model('mistral')}"]:
        with pytest.raises(InputError, match=f"would change: {change.partition('=')[0]} "):
            train_on_gloo(make_config(change))
    assert Run(before.folder).record == before.record


def test_a_run_goes_on_after_its_files_have_moved(
    make_config, copy_of_run, train_on_gloo, tmp_path, data_files
):
    config = make_config()
    copy_of_run(config, pause_at=3)
    moved = {
        "output": shutil.move(config.output, tmp_path / "elsewhere"),
        "model.path": shutil.copytree(config.model.path, tmp_path / "model"),
        "data.train": shutil.copy(data_files["train"], tmp_path),
    }
    run = train_on_gloo(make_config(*(f"{key}={path}" for key, path in moved.items())))
    assert_same_curves(run.curves, plain.train(config, {"target_modules": "all-linear"}))
