"""Runs and sweeps that release 0.1.0 stored. make_fixture.py says how they were made."""

import json
import shutil

import pytest

from orchestrator import InputError, inspect_data, load_config, sweep
from tests.support.cli import raysft
from tests.support.releases import SWEEP, unpack_release
from tests.support.runs import Run, assert_same_curves, evaluate_on_gloo
from tests.support.tiny import chat


@pytest.fixture
def stored(tmp_path):
    return unpack_release(tmp_path)


def job(stored, name, *overrides):
    return load_config(stored / "job.yaml", [f"name={name}", *overrides])


def test_an_interrupted_run_goes_on_to_its_own_curve(stored, train_on_gloo):
    config, unbroken = job(stored, "interrupted"), Run(stored / "runs/finished")
    then, now = unbroken.record["data"]["train"], inspect_data(config)["train"]
    assert (then["truncated"], len(then["files"])) == (1, 2)
    assert (now["truncated"], len(now["files"])) == (0, 1)

    train_on_gloo(config, pause_at=4)
    run = train_on_gloo(config)
    assert_same_curves(run.curves, unbroken.curves)
    assert [attempt["from_step"] for attempt in run.record["attempts"]] == [0, 3, 4]
    assert run.record["config"]["data"]["max_length"] == 2048
    assert run.record["training_answers"].items() >= unbroken.record["training_answers"].items()
    assert (run.record["blind_test"]["rows"], run.record["blind_test"]["seen_rows"]) == (1, 1)
    assert "hunter2" not in (run.folder / "record.json").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.max_length=4096", r"data.max_length \(2048, now 4096"), ("data.train.rows=9", "rows")],
)
def test_it_still_refuses_a_change(stored, train_on_gloo, override, message):
    with pytest.raises(InputError, match=f"would change: .*{message}"):
        train_on_gloo(job(stored, "interrupted", override))


def test_tokens_that_cannot_be_made_again_are_not_replaced_by_others(stored, train_on_gloo):
    (stored / "runs/interrupted/tokens/train.arrow").write_bytes(b"")
    with pytest.raises(InputError, match=r"train\.arrow is damaged or gone, and the data now"):
        train_on_gloo(job(stored, "interrupted"))


def test_a_finished_run_and_sweep_keep_their_results(stored, train_on_gloo, capsys):
    before = Run(stored / "runs/finished").record
    assert train_on_gloo(job(stored, "finished")).record == before
    assert "was not repeated" not in "".join(capsys.readouterr())
    summary = json.loads((stored / "runs/finished-sweep/sweep.json").read_text())
    adapter = stored / "runs/finished-sweep/adapter/adapter_model.safetensors"
    trained = adapter.read_bytes()
    shutil.rmtree(adapter.parent)
    assert sweep(job(stored, "finished-sweep"), SWEEP) == summary
    assert adapter.read_bytes() == trained


@pytest.mark.parametrize("name", ["finished", "finished-sweep"])
def test_every_command_opens_them(stored, name, capsys):
    folder = stored / "runs" / name
    assert raysft(capsys, "export", folder).status == 0
    assert "1 of these prompts were trained on" in (folder / "export/README.md").read_text()
    scores = evaluate_on_gloo(folder)
    assert (scores["rows"], scores["seen_rows"]) == (1, 1)
    for command in (["export"], ["export", "--merge"], ["report"]):
        assert raysft(capsys, *command, folder).status == 0
    assert "hunter2" not in (folder / "report.html").read_text()
    assert "1 unseen prompts" in (folder / "export/README.md").read_text()
    [listed] = json.loads(raysft(capsys, "runs", folder, "--json").out)
    assert (listed["status"], listed["best"]["step"]) == ("finished", 6)


@pytest.mark.parametrize("with_trials", [True, False])
def test_a_finished_sweep_refuses_changed_data(stored, with_trials):
    if not with_trials:
        shutil.rmtree(stored / "runs/finished-sweep/trials")
    with (stored / "data/train.jsonl").open("a") as file:
        file.write(json.dumps(chat("one more", "row")) + "\n")
    with pytest.raises(InputError, match=r"would change: data\.train"):
        sweep(job(stored, "finished-sweep"), SWEEP)


def test_a_sweep_file_that_lacks_any_field_gives_its_result_or_names_the_field(stored):
    file, config = stored / "runs/finished-sweep/sweep.json", job(stored, "finished-sweep")
    whole, refused = file.read_text(), set()
    places = {
        "": lambda summary: summary,
        "config.": lambda summary: summary["config"],
        "trials.1.": lambda summary: summary["trials"][1],
    }
    for prefix, part in places.items():
        for key in part(json.loads(whole)):
            summary = json.loads(whole)
            del part(summary)[key]
            file.write_text(json.dumps(summary))
            try:
                assert sweep(config, SWEEP)["trials"] == json.loads(whole)["trials"]
            except InputError as error:
                refused.add(prefix + key)
                assert key in str(error) or key == "format"
    assert {"steps_run", "trials", "config.lora", "trials.1.best_val_loss"} <= refused
