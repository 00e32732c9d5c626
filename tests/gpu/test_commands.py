"""The commands, each with the private Ray that finds this machine's GPU."""

import json
import subprocess
import sys

import pytest
import torch

from orchestrator.wording import printable
from tests.support import plain
from tests.support.cli import write_config
from tests.support.processes import Command
from tests.support.runs import Run, assert_same_curves


@pytest.fixture
def raysft(tmp_path):
    def run(*arguments):
        with Command(*arguments, folder=tmp_path) as command:
            assert command.finish() == 0
            return command.output

    return run


@pytest.mark.parametrize("parallel", ["{engine: ddp}", "{engine: deepspeed, zero: 3}", "auto"])
def test_train(make_config, data_files, raysft, tmp_path, parallel):
    config = make_config(f"data.test={data_files['test']}", "blind_test.max_new_tokens=4")
    raysft("train", write_config(config, tmp_path / "train.yaml"), f"parallel={parallel}")
    run = Run(config.output / config.name)
    assert run.record["hardware"][0]["device"] == torch.cuda.get_device_name()
    assert (run.record["setup"]["dtype"], len(run.predictions)) == ("bfloat16", 5)
    assert 0 < run.record["performance"]["peak_memory_gib"] < 1
    assert_same_curves(run.curves, plain.train(config, {"target_modules": "all-linear"}), 0.03)


def test_sweep(make_config, raysft, tmp_path):
    grid = "sweep.space={train.lr: [3e-4, 1e-2, 3e-3], lora.rank: [2, 4]}"
    config = make_config("train.steps=9", grid)
    raysft("sweep", write_config(config, tmp_path / "sweep.yaml"))
    winner = Run(config.output / config.name)
    summary = json.loads((winner.folder / "sweep.json").read_text())
    assert summary["best"]["params"]["train.lr"] == 1e-2
    assert winner.record["hardware"][0]["gpu"]
    assert plain.delivered_val_loss(winner) == pytest.approx(
        summary["best"]["best_val_loss"], abs=0.03
    )


def test_doctor(raysft):
    assert torch.cuda.get_device_name() in raysft("doctor", "--json")


def test_chat_answers_as_the_blind_test_did(make_config, train_on_gloo, data_files, tmp_path):
    blind = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=4"]
    run = train_on_gloo(make_config(*blind, "model.dtype=float32"))
    line = next(
        line for line in run.predictions if len(line["prompt"]) == 1 and line["adapter"].strip()
    )
    chat = [sys.executable, "-m", "orchestrator", "chat", run.folder, "--max-new-tokens=4"]
    said = subprocess.check_output(chat, input=line["prompt"][0]["content"], text=True)
    assert printable(line["adapter"]).strip() in said
