"""What becomes of a run whose files are deleted, damaged or edited."""

import io
import json
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from orchestrator import InputError, RunFailed
from orchestrator.runs.damage import looks_damaged
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.record import Record
from orchestrator.runs.resuming import mend_finished
from tests.support import plain
from tests.support.cli import raysft
from tests.support.runs import Run, assert_same_curves

WEIGHTS = "adapter_model.safetensors"
STILL = "train.lr=1e-30"


def zero_bytes(path, count=64):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size * 3 // 4)
        file.write(bytes(count))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-8] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def edit(path):
    """In place, as a hard link would pass on."""
    tensors = {name: 2 * tensor for name, tensor in load_file(path).items()}
    save_file(tensors, draft := path.with_name("draft"), {"format": "pt"})
    path.write_bytes(draft.read_bytes())
    draft.unlink()


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def change_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def as_first_released(run):
    """With no checksums, and a result that is hard-linked."""
    for state in run.folder.glob("checkpoints/*/state.json"):
        state.with_name("metrics.json").unlink()
        fields = json.loads(state.read_text())
        del fields["checksums"], fields["sha256"], fields["file_sizes"]["metrics.json"]
        state.write_text(json.dumps(fields | {"format": 1}))
    record = run.record
    del record["checksums"], record["model"]["tensors"], record["model"]["tokenizer"]
    (run.folder / "record.json").write_text(json.dumps(record))
    best = RunFolder(run.folder).checkpoint(record["best"]["step"])
    for file in (*best.glob("weights/*"), *run.folder.glob("tokenizer/*")):
        (run.folder / "adapter" / file.name).unlink()
        (run.folder / "adapter" / file.name).hardlink_to(file)
    return run


@pytest.fixture
def unbroken(make_config, train_on_gloo):
    return train_on_gloo(make_config("name=unbroken"))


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
    make_config, train_on_gloo, unbroken, name, damage, resumed
):
    damage(train_on_gloo(make_config(), pause_at=5).folder / name)
    run = train_on_gloo(make_config())
    assert run.record["attempts"][-1]["from_step"] == resumed
    assert_same_curves(run.curves, unbroken.curves, 1e-6)
    assert run.record["checksums"]["tokenizer"] == unbroken.record["checksums"]["tokenizer"]
    assert plain.delivered_val_loss(run) == pytest.approx(run.record["best"]["val_loss"], abs=1e-4)


def _another_seed(state):
    state["seed"] += 1


def test_with_every_checkpoint_damaged_the_adapter_stays_until_it_is_matched(
    make_config, train_on_gloo, unbroken
):
    first = train_on_gloo(make_config(), pause_at=4)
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
    make_config, train_on_gloo, tmp_path
):
    run = train_on_gloo(make_config(), pause_at=4)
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
    make_config, train_on_gloo, data_files, ending
):
    first = train_on_gloo(make_config())
    change_json(first.folder / "record.json", lambda r: r.update(status="running", ending=ending))
    shutil.rmtree(first.folder / "checkpoints")
    adapter = contents(first.folder / "adapter")
    run = train_on_gloo(
        make_config(f"data.test={data_files['test']}", "blind_test.max_new_tokens=1")
    )
    assert (run.record["status"], run.record["best"]) == ("finished", first.record["best"])
    assert run.record["blind_test"] and run.metrics == first.metrics
    assert contents(run.folder / "adapter") == adapter


@pytest.mark.parametrize("stored", [lambda run: run, as_first_released])
def test_a_finished_result_is_made_again(make_config, train_on_gloo, uses, stored):
    run = stored(train_on_gloo(make_config()))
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


def test_a_finished_runs_checkpoint_and_curve_are_mended(make_config, train_on_gloo):
    run = train_on_gloo(make_config("lora=null", "train.lr=1e-3"))
    before = contents(run.folder)
    zero_bytes(next(run.folder.glob("checkpoints/step-000006/weights/*.safetensors")))
    cut(run.folder / "metrics.jsonl")
    (run.folder / "model/config.json").unlink()
    train_on_gloo(make_config("lora=null", "train.lr=1e-3"))
    assert contents(run.folder) == before


def test_a_sweeps_result_is_made_again_from_its_trial(make_config, train_on_gloo, tmp_path):
    trial = train_on_gloo(make_config(f"output={tmp_path}/sweep/trials", "name=trial"))
    shutil.copy(trial.folder / "record.json", home := tmp_path / "sweep")
    shutil.rmtree(trial.folder / "checkpoints")
    mend_finished(RunFolder(home), Record.model_validate(trial.record))
    for name in ("adapter", "tokenizer"):
        assert contents(home / name) == contents(trial.folder / name)


def test_an_edited_adapter_is_used_without_the_runs_scores(make_config, train_on_gloo, uses):
    run = train_on_gloo(make_config(), pause_at=3)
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


def test_a_kill_between_the_result_and_the_record_is_no_edit(make_config, train_on_gloo, capsys):
    early = train_on_gloo(make_config(), pause_at=3)
    run = train_on_gloo(make_config())
    (run.folder / "record.json").write_text(json.dumps(early.record))
    assert "changed" not in raysft(capsys, "export", run.folder).out
    assert json.loads((run.folder / "export/export.json").read_text())["best"] == run.record["best"]


def test_a_run_without_checksums_resumes_and_loses_its_links(
    make_config, train_on_gloo, unbroken, capsys
):
    run = as_first_released(train_on_gloo(make_config(), pause_at=3))
    assert raysft(capsys, "export", run.folder).status == 0
    assert {file.stat().st_nlink for file in run.folder.glob("adapter/*")} == {1}
    run = train_on_gloo(make_config())
    assert run.record["attempts"][-1]["from_step"] == 3
    assert_same_curves(run.curves, unbroken.curves, 1e-6)

    run = as_first_released(train_on_gloo(config := make_config("name=edited"), pause_at=3))
    edit(run.folder / "adapter" / WEIGHTS)
    os.utime(run.folder / "checkpoints/step-000003/state.json", (0, 0))
    assert_same_curves(train_on_gloo(config).curves, unbroken.curves, 1e-6)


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


@given(start=st.floats(0, 1), length=st.integers(1, 400), fill=st.sampled_from([0, 0xFF]))
def test_overwritten_bytes_are_never_taken_for_an_edit(tmp_path_factory, start, length, fill):
    folder, chance = tmp_path_factory.getbasetemp(), torch.Generator().manual_seed(0)
    tensors = {f"{n}.lora_B.weight": torch.randn(8, 4, generator=chance) for n in range(5)}
    save_file(tensors, original := folder / "original.safetensors")
    content = bytearray(original.read_bytes())
    first = int(start * (len(content) - length))
    content[first : first + length] = bytes([fill]) * length
    (copy := folder / "copy.safetensors").write_bytes(content)
    assert looks_damaged(copy, original, changed=True) == (content != original.read_bytes())
    save_file({name: tensor * (1.5 + start) for name, tensor in tensors.items()}, copy)
    assert not looks_damaged(copy, original, changed=True)
    assert not looks_damaged(copy, changed=True)
