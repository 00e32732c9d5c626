"""What release 0.1.0 stored, after parts of it were deleted or damaged."""

import json
import shutil

import pytest

from orchestrator import InputError, load_config, sweep
from orchestrator.tuning.space import Space
from orchestrator.tuning.sweep_state import SweepFolder, SweepState
from tests.support.cli import raysft
from tests.support.releases import SWEEP, unpack_release
from tests.support.tiny import chat

INNER = ("model.fingerprint", "best.val_loss", "data.train", "config.lora", "template.text")


@pytest.fixture
def stored(tmp_path):
    return unpack_release(tmp_path)


def job(stored, name):
    return load_config(stored / "job.yaml", {"name": name, **(SWEEP if "sweep" in name else {})})


@pytest.mark.parametrize("command", ["train", "sweep", "export"])
def test_a_record_that_lacks_a_field_gives_its_result_or_names_the_field(
    stored, command, train_on_gloo, capsys
):
    name = "finished-sweep" if command == "sweep" else "finished"
    file, refused = stored / "runs" / name / "record.json", set()
    whole = file.read_text()

    def export(_):
        if (result := raysft(capsys, "export", file.parent)).status:
            raise InputError(result.err)

    for key in [*json.loads(whole).keys() - {"format"}, *INNER]:
        record, (outer, _, inner) = json.loads(whole), key.rpartition(".")
        del (record[outer] if outer else record)[inner]
        file.write_text(json.dumps(record))
        try:
            {"train": train_on_gloo, "sweep": sweep, "export": export}[command](job(stored, name))
        except InputError as error:
            assert f"`{key}` is missing" in str(error)
            refused.add(key)
    assert refused >= {*INNER, "training_answers"} and "git" not in refused


def test_a_sweeps_tokens_come_back_from_its_trials(stored):
    tokens = stored / "runs/finished-sweep/tokens/train.arrow"
    trained = tokens.read_bytes()
    shutil.rmtree(tokens.parent)
    assert sweep(job(stored, "finished-sweep"))["status"] == "finished"
    assert tokens.read_bytes() == trained


@pytest.mark.parametrize("name", ["finished-sweep", "interrupted-sweep"])
def test_a_sweep_without_its_file_is_told_so(stored, name):
    (stored / "runs" / name / "sweep.json").unlink()
    with pytest.raises(InputError, match=r"sweep\.json is gone.*is still a run"):
        sweep(job(stored, name))


def test_a_trial_whose_folder_is_gone_is_run_again_and_does_not_win_meanwhile(stored):
    folder = SweepFolder(stored / "runs/interrupted-sweep")
    config = job(stored, folder.path.name)
    assert SweepState(Space(config), folder, folder.read_sweep()).best.status == "completed"
    shutil.rmtree(folder.path / "trials/001")
    state = SweepState(Space(config), folder, folder.read_sweep())
    assert (state.best, state.trials[0].status) == (None, "waiting")


def test_a_sweep_that_goes_on_without_its_trials_refuses_changed_data(stored):
    shutil.rmtree(stored / "runs/finished-sweep/trials")
    summary = json.loads((file := stored / "runs/finished-sweep/sweep.json").read_text())
    file.write_text(json.dumps(summary | {"status": "interrupted"}))
    with (stored / "data/train.jsonl").open("a") as data:
        data.write(json.dumps(chat("one more", "row")) + "\n")
    with pytest.raises(InputError, match=r"would change: data\.train"):
        sweep(job(stored, "finished-sweep"))


def test_a_secret_in_an_old_message_is_not_carried_over(stored, train_on_gloo):
    record = json.loads((file := stored / "runs/interrupted/record.json").read_text())
    record["attempts"][0]["cause"] = record["warnings"][0] = "hunter2 was refused"
    file.write_text(json.dumps(record))
    record = train_on_gloo(job(stored, "interrupted")).record
    assert record["attempts"][0]["cause"] == "<redacted> was refused"
    assert "hunter2" not in file.read_text()
