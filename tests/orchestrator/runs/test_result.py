"""A run knows its own base, and its own tokenizer."""

import io
import json
import shutil

import pytest

from orchestrator import InputError
from orchestrator.models.fingerprints import files_fingerprint
from tests.support.cli import raysft
from tests.support.tiny import make_model
from trainers.job import ModelSpec


def forget_digests(run):
    del run.record["model"]["tensors"], run.record["model"]["tokenizer"]
    (run.folder / "record.json").write_text(json.dumps(run.record))


@pytest.mark.parametrize("old", [False, True])
def test_a_runs_own_merged_model_is_not_its_base(
    make_config, copy_of_run, train_on_gloo, tmp_path, capsys, monkeypatch, old
):
    monkeypatch.setattr(
        "orchestrator.models.fingerprints.FILE_SAMPLES", 1
    )  # As sparse as in 140 GB.
    run = copy_of_run(make_config(target := "lora.targets=layers.1.self_attn.v_proj"), pause_at=3)
    assert raysft(capsys, "export", run.folder, "--merge", "--to", tmp_path / "m").status == 0
    if old:
        forget_digests(run)
    else:
        (tmp_path / "m/export.json").unlink()
    shutil.copy(make_config().model.path + "/config.json", tmp_path / "m")
    same_files = files_fingerprint(
        ModelSpec(tmp_path / "m"), json.loads((tmp_path / "m/config.json").read_text())
    )
    assert same_files == run.record["model"]["fingerprint"]
    base = f"model.path={tmp_path / 'm'}"
    assert "is not the base" in raysft(capsys, "export", run.folder, "--merge", base).err
    with pytest.raises(InputError, match=r"would change: model\.path"):
        train_on_gloo(make_config(target, base))
    assert train_on_gloo(make_config(target)).record["status"] == "finished"


def test_a_base_with_an_adapter_copied_into_it_is_refused(
    make_config, train_on_gloo, tmp_path, capsys
):
    path = f"model.path={(base := make_model(tmp_path / 'base', 'llama'))}"
    run = train_on_gloo(make_config(path), pause_at=3)
    shutil.copytree(run.folder / "adapter", base, dirs_exist_ok=True)
    for command in ("eval", "chat"):
        assert "holds an adapter too" in raysft(capsys, command, run.folder).err
    with pytest.raises(InputError, match="holds an adapter too"):
        train_on_gloo(make_config(path, "name=another"))
    (base / "adapter_config.json").unlink()
    assert train_on_gloo(make_config(path)).record["status"] == "finished"


@pytest.mark.parametrize("old", [False, True])
def test_a_changed_tokenizer_is_never_used(
    make_config, train_on_gloo, tmp_path, capsys, monkeypatch, old
):
    config = make_config(f"model.path={(base := make_model(tmp_path / 'base', 'llama'))}")
    run = train_on_gloo(config, pause_at=3)
    if old:
        forget_digests(run)

    def chat():
        monkeypatch.setattr("sys.stdin", io.StringIO("disk full"))
        return raysft(capsys, "chat", run.folder, "--max-new-tokens", 6)

    before = chat()
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    plain = list(vocabulary)[3:]
    vocabulary |= dict(zip(plain, [vocabulary[word] for word in reversed(plain)], strict=True))
    (base / "tokenizer.json").write_text(json.dumps(tokenizer))
    after = chat()
    assert (after.status, after.out) == (0, before.out)
    assert "has changed since training" in after.err and "has changed" not in before.err
    with pytest.raises(InputError, match="its tokenizer has changed"):
        train_on_gloo(config)
    shutil.copytree(run.folder / "tokenizer", base, dirs_exist_ok=True)
    assert train_on_gloo(config).record["status"] == "finished"
