"""Time from command to winner: `raysft sweep` against a shell loop of `swift sft` over a grid.

    python -m benchmarks.sweep DATA FOLDER [TASK]

DATA and TASK are as for `benchmarks.regret.grid`. Each part leaves its figures in FOLDER, and is
skipped when they are there.
"""

import json
import os
import re
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks import peers
from benchmarks.regret.tasks import MODEL, write_task
from orchestrator import load_config
from orchestrator.tuning.racing import can_be_told_apart
from trainers.batching.tokens import TokenFile
from trainers.storage.model_files import download

GRID = list(product((1e-4, 3e-4, 1e-3, 3e-3), (2, 8, 32)))
# What the model's own template puts before a row, so that both train on the same tokens.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def ours(folder, config):
    command = [sys.executable, "-m", "orchestrator", "sweep", config]
    # A cache of its own, so that the data is prepared within the time.
    environment = {**os.environ, "RAYSFT_CACHE": f"{folder}-cache"}
    started = time.monotonic()
    subprocess.run(
        [*command, f"output={folder.parent}", f"name={folder.name}"], env=environment, check=True
    )
    seconds = time.monotonic() - started
    texts = (path.read_text() for path in folder.glob("trials/*/metrics.jsonl"))
    lines = [json.loads(line) for text in texts for line in text.splitlines()]
    summary = json.loads((folder / "sweep.json").read_text())
    return {
        "seconds": seconds,
        "steps": summary["steps_run"],
        # Trials that share a pass all record its one time.
        "step_seconds": sum({line.get("step_seconds", 0) for line in lines}),
        "winner": summary["best"]["params"],
    }


def swift_run(folder, config, lr, rank):
    """At ms-swift's fastest on CPU, with one validation, at the end."""
    config = load_config(config, {"train.lr": lr, "lora.rank": rank})
    options = {"use_logits_to_keep": True, "system": SYSTEM}
    fastest = peers.Recipe(config.train.global_batch, False, options, peers.KEPT_MEMORY)
    command, env = peers.swift(config, fastest, folder)
    started = time.monotonic()
    done = subprocess.run(command, env=peers.environment(env), capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode:
        sys.exit(f"swift sft failed:\n{done.stderr[-3000:]}")
    log = next(folder.rglob("logging.jsonl")).read_text()

    def last(name):
        return float(re.findall(rf'"{name}": "?([\d.e+-]+)', log)[-1])

    return {
        "seconds": seconds,
        "steps": config.train.steps,
        "step_seconds": last("train_runtime") - last("eval_runtime"),
        "val_loss": last("eval_loss"),
    }


@torch.no_grad()
def stock_losses(adapter, tokens):
    """One measure for both winners: each row's part of the validation loss."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model, file, sums = PeftModel.from_pretrained(model, adapter).eval(), TokenFile(tokens), []
    for row in map(file.sequence, range(file.rows)):
        ids, labelled = torch.tensor(row.input_ids).long(), torch.tensor(row.labelled[1:])
        logits = model(input_ids=ids[None]).logits[0, :-1]
        sums.append(F.cross_entropy(logits[labelled], ids[1:][labelled], reduction="sum"))
    return torch.stack(sums).numpy() / file.labelled_in(range(file.rows))


def kept(folder, measure, *arguments):
    figures = folder.with_name(f"{folder.name}.json")
    if not figures.exists():
        if folder.exists():
            sys.exit(f"{folder} is from a run that was cut short. Remove it.")
        figures.write_text(json.dumps(measure(folder, *arguments)))
    print(f"{folder.name}: {figures.read_text()}", flush=True)
    return json.loads(figures.read_text())


def main(data, folder, task="e2e-1"):
    folder = Path(folder).absolute()
    config = write_task(task, Path(data), folder / task)
    download(MODEL, None, weights=True)

    def loop_over(points):
        folders = {point: folder / "swift-{}-{}".format(*point) for point in points}
        return {own: kept(own, swift_run, config, *point) for point, own in folders.items()}

    # The sweep goes in the middle of the loop, as a machine's speed drifts.
    runs = loop_over(GRID[: len(GRID) // 2])
    sweep = kept(folder / "sweep", ours, config)
    runs |= loop_over(GRID[len(GRID) // 2 :])

    loop = {
        key: sum(run[key] for run in runs.values()) for key in ("seconds", "steps", "step_seconds")
    }
    whole, steps, stepping = (loop[key] / sweep[key] for key in loop)
    print(f"Loop {loop}\n{whole:.2f} times faster, which is the product of:")
    print(f"  fewer steps                        {steps:.2f}")
    print(f"  a faster step                      {stepping / steps:.2f}")
    print(f"  start-up, validations and the rest {whole / stepping:.2f}")
    best, tokens = (
        min(runs, key=lambda own: runs[own]["val_loss"]),
        folder / "sweep/tokens/validation.arrow",
    )
    theirs = stock_losses(next(best.rglob("adapter_config.json")).parent, tokens)
    own = stock_losses(folder / "sweep/adapter", tokens)
    print(f"The loop's winner, {best.name}: {theirs.sum():.4f}")
    print(f"The sweep's, {sweep['winner']}: {own.sum():.4f}")
    print(
        f"The validation rows can{'' if can_be_told_apart(own, theirs) else 'not'} tell them apart."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
