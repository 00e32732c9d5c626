"""Time from command to winner: `raysft sweep` against a shell loop of `swift sft` over the same grid.

    python -m benchmarks.sweep FOLDER

Each part leaves its figures in FOLDER, and is skipped when they are there.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from itertools import pairwise, product
from pathlib import Path

from benchmarks import peers
from orchestrator import load_config
from trainers.storage.model_files import download

CONFIG = Path(__file__).parents[1] / "examples" / "triage" / "sweep.yaml"
POLL_SECONDS = 0.05


def ours(folder, *overrides):
    """The loop has no blind test, so this has none."""
    command = [sys.executable, "-m", "orchestrator", "sweep", CONFIG, "data.test=null"]
    command += [f"output={folder.parent}", f"name={folder.name}", *overrides]
    arrivals, seen, started = [], {}, time.monotonic()
    # A cache of its own, so that the data is prepared within the time.
    environment = {**os.environ, "RAYSFT_CACHE": f"{folder}-cache"}
    with subprocess.Popen(command, env=environment) as process:
        while process.poll() is None:
            time.sleep(POLL_SECONDS)
            for path in folder.glob("trials/*/metrics.jsonl"):
                size, count = seen.get(path, (0, 0))
                if path.stat().st_size > size:
                    text = path.read_text()
                    lines = text.split("\n")[:-1]
                    arrivals += [(time.monotonic(), path, json.loads(x)) for x in lines[count:]]
                    seen[path] = len(text), len(lines)
    if process.returncode:
        sys.exit("raysft sweep failed.")
    # From one trial's last validation to the start of the next one's first step.
    measured = [entry for entry in arrivals if entry[2]["step"]]
    changes = [
        now - before - line["step_seconds"]
        for (before, last, _), (now, path, line) in pairwise(measured)
        if path != last and "step_seconds" in line
    ]
    summary = json.loads((folder / "sweep.json").read_text())
    lines = [line for _, _, line in arrivals]
    return {
        "seconds": time.monotonic() - started,
        "steps": summary["steps_run"],
        "step_seconds": sum(line.get("step_seconds", 0) for line in lines),
        "val_seconds": sum(line.get("val_seconds", 0) for line in lines),
        "change_median": statistics.median(changes),
        "change_longest": max(changes),
        "winner": summary["best"]["params"],
        "val_loss": summary["best"]["best_val_loss"],
    }


def swift_run(folder, lr, rank, tuned=True):
    """At ms-swift's fastest on CPU, with one validation, at the end; or with its defaults, as often as ours."""
    config = load_config(CONFIG, {"train.lr": lr, "lora.rank": rank})
    rows, every = config.train.global_batch, config.train.eval_every
    fastest = peers.Recipe(rows, False, {"use_logits_to_keep": True}, peers.KEPT_MEMORY)
    untuned = peers.Recipe(rows, options={"eval_steps": every, "save_steps": every})
    command, env = peers.swift(config, fastest if tuned else untuned, folder)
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
        "loop_seconds": last("train_runtime"),
        "val_loss": last("eval_loss"),
    }


def kept(folder, measure, *arguments):
    figures = folder.with_name(f"{folder.name}.json")
    if not figures.exists():
        if folder.exists():
            sys.exit(f"{folder} is from a run that was cut short. Remove it.")
        figures.write_text(json.dumps(measure(folder, *arguments)))
    print(f"{folder.name}: {figures.read_text()}", flush=True)
    return json.loads(figures.read_text())


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    download(load_config(CONFIG).model.path, None, weights=True)
    space = load_config(CONFIG).sweep.space
    grid = list(product(space["train.lr"], space["lora.rank"]))

    def loop_over(points):
        return [kept(folder / f"swift-{lr}-{rank}", swift_run, lr, rank) for lr, rank in points]

    # The sweep goes in the middle of the loop, as a machine's speed drifts.
    loop = loop_over(grid[: len(grid) // 2])
    pruned = kept(folder / "pruned", ours)
    loop += loop_over(grid[len(grid) // 2 :])
    # Like the loop, it validates at the end only.
    steps = load_config(CONFIG).train.steps
    whole = kept(folder / "unpruned", ours, "sweep.prune=false", f"train.eval_every={steps}")
    untuned = kept(folder / "swift-untuned", swift_run, *grid[len(grid) // 2], False)

    loop_seconds = sum(run["seconds"] for run in loop)
    training = sum(run["loop_seconds"] for run in loop)
    # Both of ours take the same steps, so a change in their pace is the machine's drift.
    drift = (whole["step_seconds"] / whole["steps"]) / (pruned["step_seconds"] / pruned["steps"])
    our_training = (whole["step_seconds"] + whole["val_seconds"]) / drift
    unpruned_seconds = whole["seconds"] / drift
    # The loop, had it our step and kept its own start-up for each trial.
    with_our_step = loop_seconds - training + our_training
    print(f"Loop {loop_seconds:.0f} s, sweep {pruned['seconds']:.0f} s")
    print(f"Unpruned {whole['seconds']:.0f} s, or {unpruned_seconds:.0f} s at the sweep's pace")
    print(f"{loop_seconds / pruned['seconds']:.2f} times faster, which is the product of:")
    print(f"  the step   {loop_seconds / with_our_step:.2f}")
    print(f"  residency  {with_our_step / unpruned_seconds:.2f}")
    print(f"  pruning    {unpruned_seconds / pruned['seconds']:.2f}")
    print(f"One untuned run of swift sft: {untuned['seconds']:.0f} s")
    print(f"Winner {pruned['winner']}: {pruned['val_loss']:.4f}")
    print(f"Unpruned best {whole['winner']}: {whole['val_loss']:.4f}")
    print(f"The loop's best: {min(run['val_loss'] for run in loop):.4f}")
    print(
        f"A change of trial: median {pruned['change_median']:.2f} s, longest {pruned['change_longest']:.2f} s"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
