"""What the command does on a laptop, which lacks the `train` extra."""

import subprocess
import sys
from importlib.metadata import version

from tests.support.cli import raysft
from tests.support.releases import unpack_release

PROGRAM = """
import shlex, sys
absent = "torch transformers tokenizers peft accelerate safetensors huggingface_hub pandas optuna"
sys.modules.update(dict.fromkeys(absent.split()))
from orchestrator.cli import main

for command in sys.argv[1:]:
    try:
        main(shlex.split(command))
    except SystemExit as ending:
        print("status", ending.code)
"""


def test_help_config_errors_runs_and_report_need_no_training_library(tmp_path):
    commands = {
        "--help": 0,
        "train job.yaml train.rate=1": 2,
        "sweep job.yaml sweep.space=1": 2,
        "runs": 0,
        "report runs/finished": 0,
        "train job.yaml": 2,
    }
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM, *commands],
        cwd=unpack_release(tmp_path),
        capture_output=True,
        text=True,
    )
    statuses = [int(line[7:]) for line in ended.stdout.splitlines() if line.startswith("status ")]
    assert statuses == list(commands.values()), ended.stderr
    assert "train.rate" in ended.stderr and "sweep.space" in ended.stderr
    assert ended.stderr.count("which is not installed here") == 1
    assert "finished-sweep" in ended.stdout
    assert "<svg" in (tmp_path / "runs/finished/report.html").read_text()


def test_the_version(capsys):
    assert raysft(capsys, "--version").out == f"raysft {version('raysft')}\n"
