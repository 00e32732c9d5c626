"""raysft, ms-swift and LLaMA-Factory in turn, on the same model, rows, batch and cores.

    python -m benchmarks.step FOLDER NAME=FILE ... [--model MODEL] [--rounds N] [--steps N]
        [--search] [--only PATTERN]

Each FILE is a workload, of messages or in Alpaca's form. Each run leaves its figures in FOLDER, and
is skipped when they are there. On a machine with several GPUs, show it one. With --search, the
peers' other settings are timed instead. MODEL is a Llama with SmolLM2's chat template.
"""

import argparse
import gc
import json
import random
import re
import shutil
import statistics
import sys
import time
from functools import cache
from itertools import product
from pathlib import Path

import torch
import yaml
from peft import PeftModel
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import peers
from benchmarks.peers import KEPT_MEMORY, ON_GPU, Recipe, folder_of
from benchmarks.watching import watch
from orchestrator import load_config
from tests.support import plain
from tests.support.tiny import read_jsonl, write_jsonl
from trainers.modeling.loading import skeleton

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, HELD_OUT, EPOCH = 8, 8, 10
STEPS, BEST_ROWS = (20, BATCH) if ON_GPU else (3, 1)
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
# Each program has a default of its own for a row without one.
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}


def raysft(config, _recipe, folder):
    (file := folder / "job.yaml").write_text(yaml.safe_dump(config.recorded()))
    command = [sys.executable, "-m", "orchestrator", "train", file]
    return command, {"RAYSFT_CACHE": str(folder / "cache")}


PROGRAMS = {
    "raysft": (raysft, None),
    "ms-swift, best": (
        peers.swift,
        Recipe(BEST_ROWS, False, {"use_logits_to_keep": True}, KEPT_MEMORY),
    ),
    "LLaMA-Factory, best": (peers.llama_factory, Recipe(BEST_ROWS, False, {}, KEPT_MEMORY)),
    "ms-swift, usual": (peers.swift, Recipe()),
    "LLaMA-Factory, usual": (peers.llama_factory, Recipe()),
}
CANDIDATES = {
    f"{name}, {rows} rows{', by length' * grouped}": (
        start,
        Recipe(rows, False, options | (by_length if grouped else {}), KEPT_MEMORY),
    )
    for name, start, options, by_length in [
        ("ms-swift", peers.swift, {"use_logits_to_keep": True}, {"group_by_length": True}),
        ("LLaMA-Factory", peers.llama_factory, {}, {"train_sampling_strategy": "group_by_length"}),
    ]
    for rows, grouped in [(1, False), (2, True), (4, True), (8, False), (8, True)]
}
if ON_GPU:  # These need the package liger-kernel.
    CANDIDATES |= {
        "ms-swift, Liger": (peers.swift, Recipe(BATCH, False, {"use_liger_kernel": True})),
        "LLaMA-Factory, Liger": (
            peers.llama_factory,
            Recipe(BATCH, False, {"enable_liger_kernel": True}),
        ),
    }


@cache
def rows_of(file):
    rows = json.loads(file.read_text()) if file.suffix == ".json" else read_jsonl(file)

    def turns(row):
        prompt = "\n".join(filter(None, [row.get("instruction"), row.get("input")]))
        pair = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": row.get("output")},
        ]
        messages = row.get("messages", pair)
        return messages if messages[0]["role"] == "system" else [SYSTEM, *messages]

    return [{"messages": turns(row)} for row in random.Random(0).sample(rows, len(rows))]


def measure(start, recipe, model, file, steps, seed, folder):
    """Whole epochs, so that all programs compute the same rows, whatever their order.

    Of several, the first is a warm-up.
    """
    rows, skipped = rows_of(file), EPOCH * (steps > EPOCH)
    held, train = rows[:HELD_OUT], rows[HELD_OUT:][: min(steps, EPOCH) * BATCH]
    config = load_config(
        {
            "output": folder,
            "seed": seed,
            "model": {"path": model},
            # Only raysft validates before it trains, so that gets one row. All are scored afterwards.
            "data": {
                "train": write_jsonl(folder / "train.jsonl", train),
                "validation": write_jsonl(folder / "validation.jsonl", held[:1]),
            },
            "train": {
                "steps": steps,
                "eval_every": steps,
                "lr": 1e-3,
                "warmup": 0,
                "schedule": "constant",
            },
        }
    )
    figures = watch(*start(config, recipe, folder), folder, steps, skipped)
    last = (
        f"run/checkpoints/step-{steps:06}/weights" if start is raysft else f"**/checkpoint-{steps}"
    )
    figures["val_loss"] = held_out_loss(model, next(folder.glob(last)), held)
    if start is raysft:
        lines = [line for line in read_jsonl(folder / "run/metrics.jsonl") if "loss" in line]
        figures["products_per_second"] = products(model, lines) / steps / figures["step_seconds"]
    return figures


@torch.no_grad()
def held_out_loss(model, adapter, rows):
    """With stock PEFT, and one mask for all."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    base = AutoModelForCausalLM.from_pretrained(model, device_map=DEVICE).float()
    encoded = [[tensor.to(DEVICE) for tensor in plain.encode(tokenizer, row)] for row in rows]
    return plain.mean_loss(PeftModel.from_pretrained(base, adapter).eval(), encoded).item()


def products(model, steps):
    """Operations in the frozen layers' and the head's products, forward and backward; not attention's."""
    shapes = skeleton(folder_of(model), trust_remote_code=False)
    layers, head = (
        sum(p.numel() for p in part.parameters()) for part in (shapes.model.layers, shapes.lm_head)
    )
    return 4 * sum(
        layers * line["computed_tokens"] + head * line["labelled_tokens"] for line in steps
    )


def product_rate():
    """The machine's best of ten, on square matrices."""
    size = 8192 if ON_GPU else 2048
    matrix, seconds = torch.randn(size, size, device=DEVICE, dtype=DTYPE), []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def run_in_turn(programs, name, file, options):
    """Each program's figures, round by round."""
    rounds = {program: [] for program in programs if re.search(options.only, program)}
    for seed, program in product(range(options.rounds), rounds):
        folder = options.folder.absolute() / re.sub(
            r"\W+", "-", f"{name} {options.steps} {program} {seed}"
        )
        if not (kept := folder / "figures.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            figures = measure(
                *programs[program], options.model, Path(file), options.steps, seed, folder
            )
            kept.write_text(json.dumps(figures))
            gc.collect()  # The scored model must leave the GPU to the next program.
            torch.cuda.empty_cache()
        print(folder.name, kept.read_text(), flush=True)
        rounds[program].append(json.loads(kept.read_text()))
    return rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--only", default="", metavar="PATTERN", help="Of the programs' names.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    if options.steps > EPOCH and options.steps % EPOCH:
        parser.error(f"Above {EPOCH}, --steps should be a multiple of it.")
    folder_of(options.model)
    for name, _, file in (workload.partition("=") for workload in options.workloads):
        rounds = run_in_turn(CANDIDATES if options.search else PROGRAMS, name, file, options)
        if "raysft" in rounds:
            show(name, rounds)


def show(name, rounds):
    def median(program, key):
        return statistics.median(figures[key] for figures in rounds[program])

    headings = (
        "",
        "step",
        "against raysft",
        "first step",
        "peak",
        "all processes",
        "validation loss",
    )
    table = Table(*headings, title=name)
    for program, figures in rounds.items():
        step, losses = median(program, "step_seconds"), sorted(one["val_loss"] for one in figures)
        table.add_row(
            program,
            f"{step:.2f} s",
            f"{step / median('raysft', 'step_seconds'):.2f}",
            f"{median(program, 'first_step_seconds'):.1f} s",
            f"{median(program, 'peak_gib'):.1f} GiB",
            f"{median(program, 'all_processes_gib'):.1f} GiB",
            f"{statistics.median(losses):.3f} ({losses[0]:.3f} to {losses[-1]:.3f})",
        )
    Console(width=130).print(table)
    print(f"Ray and the driver take {median('raysft', 'helpers_share'):.1%} of the processor time.")
    ours, rate = median("raysft", "products_per_second"), product_rate()
    print(
        f"raysft's products run at {ours / 1e9:.0f} GFLOP/s, {ours / rate:.0%} of {rate / 1e9:.0f}."
    )


if __name__ == "__main__":
    main()
