import json
import shlex

import pytest

from orchestrator.export.serving import adapter_commands, model_commands
from tests.support.cli import raysft


def option(command, name):
    words = shlex.split(command)
    return words[words.index(name) + 1]


@pytest.mark.parametrize(("rank", "room"), [(1, 8), (16, 16), (17, 32), (257, 320), (512, 512)])
def test_vllm_is_given_a_rank_that_it_takes(rank, room):
    [command] = adapter_commands(
        "FOLDER", "org/base", rank=rank, commit="c0ffee", own_code=False, own_prompts=False
    )
    assert command == (
        "vllm serve org/base --revision c0ffee "
        f"--enable-lora --max-lora-rank {room} --lora-modules tuned=FOLDER"
    )


@pytest.mark.parametrize("folder", ["/runs/lr=1e-4", "/runs/a,b", "/it's $HOME=1"])
def test_a_path_reaches_the_server_as_it_is(folder):
    [command] = adapter_commands(
        folder, "BASE", rank=8, commit=None, own_code=True, own_prompts=True
    )
    assert json.loads(option(command, "--lora-modules"))["path"] == folder
    assert option(command, "--generation-config") == folder and "--trust-remote-code" in command
    assert all(
        folder in shlex.split(one)
        for one in model_commands(folder, "", float32=False, own_code=False)
    )


def test_the_command_and_the_card_say_how_to_serve_what_was_written(trained, capsys):
    run = trained("lora.rank=24", noise=0)
    printed = raysft(capsys, "export", run.folder).out.splitlines()[-1]
    assert option(printed, "serve") == run.record["model"]["path"]
    assert option(printed, "--lora-modules") == f"tuned={run.folder / 'export'}"
    card = (run.folder / "export/README.md").read_text()
    assert "vllm serve BASE --enable-lora --max-lora-rank 32 --lora-modules tuned=FOLDER\n" in card

    wide = raysft(capsys, "export", run.folder, "--merge").out.splitlines()[-2:]
    assert [option(command, "--dtype") for command in wide] == ["float32"] * 2
    narrow = raysft(capsys, "export", run.folder, "--merge", "model.dtype=bfloat16").out
    assert "sglang" in narrow and "--dtype" not in narrow


@pytest.mark.parametrize("override", ["lora.rank=513", "lora.modules_to_save=model.norm"])
def test_no_command_is_given_for_an_adapter_that_vllm_refuses(trained, capsys, override):
    said = raysft(capsys, "export", trained(override, noise=0).folder).out
    assert "serve a merged export" in said and "vllm serve" not in said
