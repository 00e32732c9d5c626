"""ms-swift's own command, on an adapter of ours."""

import io
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from orchestrator.wording import printable
from tests.support.cli import raysft
from tests.support.tiny import chat, read_jsonl, write_jsonl


@pytest.mark.skipif(not find_spec("swift"), reason="ms-swift is not installed")
@pytest.mark.slow
def test_swift_infer_gives_the_adapters_answer(trained, capsys, monkeypatch, tmp_path):
    run = trained()
    assert raysft(capsys, "export", run.folder).status == 0
    options = {
        "model": run.record["model"]["path"],
        "adapters": run.folder / "export",
        "model_type": "llama",
        "template": "chatml",
        "torch_dtype": "float32",
        "val_dataset": write_jsonl(tmp_path / "ask.jsonl", [chat("disk full")]),
        "result_path": tmp_path / "answers.jsonl",
        "temperature": 0,
        "max_new_tokens": 6,
    }
    # What `swift infer` starts, after importing everything once itself.
    command = [sys.executable, "-m", "swift.cli.infer", *(f"--{k}={v}" for k, v in options.items())]
    caches = dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE"), str(tmp_path / "cache"))
    subprocess.run(command, cwd=tmp_path, env={**os.environ, **caches, "USE_HF": "1"}, check=True)
    (answer,) = read_jsonl(options["result_path"])

    monkeypatch.setattr("sys.stdin", io.StringIO("disk full"))
    ours = raysft(capsys, "chat", run.folder, "--base", "--max-new-tokens", 6).out
    tuned, _, base = ours.removeprefix("adapter: ").partition("\nbase: ")
    tuned = tuned.replace("<pad>", "")  # ms-swift hides special tokens.
    assert printable(answer["response"]).strip() == tuned.strip() != base.strip()
