"""Records of an earlier release, or a later one, are read and written back whole."""

import copy
import json

import pytest

from orchestrator import InputError, load_config, sweep
from orchestrator.config.keys import known_keys, lookup
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.identity import begun_run, changed_keys, differences
from orchestrator.runs.record import Record
from orchestrator.runs.recorded_config import RecordedConfig
from orchestrator.runs.scores import EvalScores
from orchestrator.runs.sweep import SweepRecord
from tests.support.releases import SWEEP, unpack_release

REQUIRED = {key for key, field in known_keys() if field.is_required()} | {"lora"}


def without(config, *keys):
    config = copy.deepcopy(config)
    for key in keys:
        section, _, name = key.rpartition(".")
        ((lookup(config, section) if section else config) or {}).pop(name, None)
    return config


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Record, "record.json"), (SweepRecord, "sweep.json"), (EvalScores, "scores.json")],
)
def test_no_field_is_added_dropped_or_changed(tmp_path, kind, name):
    files = list(unpack_release(tmp_path).rglob(name))
    assert files
    for file in files:
        stored = json.loads(file.read_text()) | {"later": [1]}
        for part in ("config", "best", "data"):
            if stored.get(part):
                stored[part]["later"] = None
        file.write_text(json.dumps(stored))
        kind.read(file).write(file)
        assert json.loads(file.read_text()) == stored


def test_a_record_that_lacks_any_key_of_the_schema_goes_on(tmp_path):
    folder = RunFolder(unpack_release(tmp_path) / "runs/interrupted")
    least = {"model": {"path": "a/b"}, "data": {"train": "a"}}
    config = load_config(least | {"sweep": {"space": {"seed": [1, 2]}}})
    for key in dict(known_keys()).keys() - REQUIRED - {"sweep", "sweep.space"}:
        edit(folder.record_file, config=without(config.recorded(), key))
        record = begun_run(folder, config)
        assert changed_keys(record.config, config, also=("sweep", "blind_test")) == [], key


def test_a_key_that_the_record_lacks_cannot_be_set_to_something_else(make_config):
    old = RecordedConfig.of(without(make_config().recorded(), "train.schedule"))
    changes = changed_keys(old, make_config("train.schedule=linear", "train.micro_batch=1"))
    assert list(map(str, changes)) == ['train.schedule ("cosine", now "linear")']


def test_a_number_beyond_todays_bounds_opens_and_is_still_compared(make_config):
    stored = make_config().recorded()
    stored["train"]["max_grad_norm"], stored["parallel"]["wait_minutes"] = 1e38, 1e9
    old = RecordedConfig.of(stored)
    assert len(differences(old, make_config())) == 2
    assert [change.key for change in changed_keys(old, make_config())] == ["train.max_grad_norm"]


def test_a_run_and_a_sweep_go_on_without_keys_that_came_later(tmp_path, train_on_gloo):
    runs, job = unpack_release(tmp_path) / "runs", tmp_path / "job.yaml"
    later = ("train.betas", "lora.alpha", "data.train_on", "sweep.reduction", "tracking")
    for file in (*runs.rglob("record.json"), *runs.rglob("sweep.json")):
        edit(file, config=without(json.loads(file.read_text())["config"], *later), later=1)
    record = train_on_gloo(load_config(job, ["name=interrupted"])).record
    assert (record["status"], record["later"]) == ("finished", 1)
    assert sweep(job, SWEEP | {"name": "finished-sweep"})["status"] == "finished"
    with pytest.raises(InputError, match=r"sweep\.reduction \(3, now 4"):
        sweep(job, SWEEP | {"name": "finished-sweep", "sweep.reduction": 4})
