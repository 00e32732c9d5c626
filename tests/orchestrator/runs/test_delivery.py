"""What becomes of a run's result that is deleted, damaged or edited."""

import io
import json
import shutil

import pytest

from orchestrator import InputError, RunFailed
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.record import Record
from orchestrator.runs.resuming import mend_finished
from tests.support import plain
from tests.support.accidents import (
    WEIGHTS,
    as_first_released,
    change_json,
    contents,
    cut,
    edit,
    zero_bytes,
)
from tests.support.cli import raysft
from tests.support.runs import Run

STILL = "train.lr=1e-30"


@pytest.fixture
def uses(capsys, monkeypatch, data_files):
    """The three commands that use a run's result."""

    def run(folder):
        monkeypatch.setattr("sys.stdin", io.StringIO("disk"))
        test = ("--data", data_files["test"], "blind_test.max_new_tokens=1")
        commands = (("export",), ("chat", "--max-new-tokens", 1), ("eval", *test))
        for name, *arguments in commands:
            yield raysft(capsys, name, folder, *arguments)

    return run


@pytest.mark.parametrize("stored", [lambda run: run, as_first_released])
def test_a_finished_result_is_made_again(make_config, copy_of_run, train_on_gloo, uses, stored):
    run = stored(copy_of_run(make_config()))
    adapter, whole = run.folder / "adapter", contents(run.folder / "adapter")
    shutil.rmtree(adapter)
    train_on_gloo(make_config())
    assert contents(adapter) == whole
    damages = [
        lambda: zero_bytes(adapter / WEIGHTS),
        lambda: (adapter / "adapter_config.json").unlink(),
        lambda: [shutil.rmtree(run.folder / name) for name in ("adapter", "tokenizer")],
    ]
    commands = uses(run.folder)
    for damage in damages:
        damage()
        result = next(commands)
        assert result.status == 0 and "rebuilt" in result.out + result.err
        assert contents(adapter) == whole

    cut(adapter / WEIGHTS)
    shutil.rmtree(run.folder / "checkpoints")
    assert all(r.status == 2 and "no whole copy" in r.err for r in uses(run.folder))
    with pytest.raises(InputError, match="no whole copy"):
        train_on_gloo(make_config())


def test_a_sweeps_result_is_made_again_from_its_trial(make_config, copy_of_run, tmp_path):
    trial = copy_of_run(make_config(f"output={tmp_path}/sweep/trials", "name=trial"))
    shutil.copy(trial.folder / "record.json", home := tmp_path / "sweep")
    shutil.rmtree(trial.folder / "checkpoints")
    mend_finished(RunFolder(home), Record.model_validate(trial.record))
    for name in ("adapter", "tokenizer"):
        assert contents(home / name) == contents(trial.folder / name)


def test_an_edited_adapter_is_used_without_the_runs_scores(
    make_config, copy_of_run, train_on_gloo, uses
):
    run = copy_of_run(make_config(), pause_at=3)
    checkpoints = contents(run.folder / "checkpoints")
    edit(file := run.folder / "adapter" / WEIGHTS)
    edited = file.read_bytes()
    assert all(r.status == 0 and "changed since" in r.out + r.err for r in uses(run.folder))
    assert (run.folder / "export" / WEIGHTS).read_bytes() == edited
    card = (run.folder / "export/README.md").read_text()
    assert "changed after training" in card and "validation loss" not in card
    assert contents(run.folder / "checkpoints") == checkpoints

    run = train_on_gloo(make_config())
    assert plain.delivered_val_loss(run) == pytest.approx(run.record["best"]["val_loss"], abs=1e-4)
    assert [p.read_bytes() for p in run.folder.glob(f"set-aside/*/adapter/{WEIGHTS}")] == [edited]


def test_a_kill_between_the_result_and_the_record_is_no_edit(
    make_config, copy_of_run, train_on_gloo, capsys
):
    early = copy_of_run(make_config(), pause_at=3)
    run = train_on_gloo(make_config())
    (run.folder / "record.json").write_text(json.dumps(early.record))
    assert "changed since" not in raysft(capsys, "export", run.folder).out
    assert json.loads((run.folder / "export/export.json").read_text())["best"] == run.record["best"]


def test_a_run_that_learnt_nothing_has_failed(make_config, train_on_gloo, data_files, uses):
    config = make_config(STILL, f"data.test={data_files['test']}")
    folder = train_on_gloo(config, pause_at=3).folder
    assert all(r.status == 2 and "no step has lowered" in r.err for r in uses(folder))
    for _ in range(2):
        with pytest.raises(RunFailed, match=r"nothing was learnt.*train\.lr") as failure:
            train_on_gloo(config)
        record = Run(folder).record
        assert (record["status"], record["blind_test"]) == ("failed", None)
        assert record["error"]["message"] == str(failure.value)
    change_json(folder / "record.json", lambda r: r.update(status="finished", error=None))
    with pytest.raises(RunFailed, match="nothing was learnt"):
        train_on_gloo(config)
    assert all(r.status == 2 and "nothing was learnt" in r.err for r in uses(folder))
