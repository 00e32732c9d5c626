"""An export that disagrees with its run is not kept. One that agrees may be pushed."""

import json

import pytest
from safetensors.torch import load_file, save_file

from orchestrator import InputError, RunFailed
from orchestrator.export import writing
from orchestrator.workflows.export import export_run
from tests.support.mock_servers import WritableHub


def lose_the_update(folder):
    file = folder / "adapter_model.safetensors"
    save_file({name: 0 * tensor for name, tensor in load_file(file).items()}, file)


def change_the_template(folder):
    file = folder / "chat_template.jinja"
    file.write_text(f"the {file.read_text()}")


def lose_the_stop_token(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0]}))


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lose_the_update, "log-probability"),
        (change_the_template, "template"),
        (lose_the_stop_token, "stop token"),
    ],
)
def test_a_spoilt_export_fails_and_leaves_the_last_one(
    make_config, copy_of_run, monkeypatch, spoil, told
):
    run = copy_of_run(make_config())
    export_run(run.folder, ())
    before = {file: file.read_bytes() for file in (run.folder / "export").iterdir()}
    monkeypatch.setattr(writing, "set_template_defaults", lambda folder, _: spoil(folder))
    with pytest.raises(RunFailed, match=f"does not agree with the run.*{told}"):
        export_run(run.folder, ())
    assert {file: file.read_bytes() for file in (run.folder / "export").iterdir()} == before


def test_a_merge_that_lost_the_update_fails(make_config, copy_of_run, monkeypatch):
    monkeypatch.setattr("orchestrator.export.weights.adapter_changes", lambda *_: {})
    with pytest.raises(RunFailed, match="does not agree with the run"):
        export_run(copy_of_run(make_config()).folder, (), merge=True)


@pytest.fixture
def hub(monkeypatch):
    with WritableHub() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "may-write")
        yield server


def test_a_push_is_private_and_replaces_the_weights_of_the_last(make_config, copy_of_run, hub):
    run = copy_of_run(make_config())
    for merge, folder in ((False, "export"), (True, "merged")):
        export_run(run.folder, (), merge=merge, push="me/tuned")
        assert hub.files == {
            file.name: file.read_bytes() for file in (run.folder / folder).iterdir()
        }
    assert hub.private is True


def test_nothing_is_written_for_a_public_repository_or_a_bad_token(
    make_config, copy_of_run, hub, monkeypatch
):
    run, hub.private = copy_of_run(make_config()), False
    with pytest.raises(InputError, match="anyone can see me/tuned"):
        export_run(run.folder, (), push="tuned")
    monkeypatch.setenv("HF_TOKEN", "may-not")
    with pytest.raises(InputError, match="hf auth login"):
        export_run(run.folder, (), push="me/tuned", public=True)
    assert not hub.files and not (run.folder / "export").exists()
