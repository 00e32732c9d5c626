"""LoRA on a model of Llama 3.1 8B's shape, on one GPU: raysft and its peers in turn.

    python -m benchmarks.gpu_step FOLDER [--only PATTERN] [--layers N]

The weights are random and take 15 GiB of FOLDER, so nothing is downloaded but the peers. ms-swift
needs the package liger-kernel beside it. Each run leaves its figures in FOLDER.
"""

import argparse
import json
import random
import re
import shutil
from pathlib import Path

from benchmarks import peers
from benchmarks.peers import ON_GPU, Recipe
from benchmarks.shapes import LLAMA, write_model
from benchmarks.step import raysft
from benchmarks.watching import watch
from orchestrator import load_config
from tests.support import tiny

LENGTH, BATCH, STEPS, COLD_STEPS = (2048, 8, 8, 3) if ON_GPU else (128, 4, 2, 1)
LIGER = {"swift": {"use_liger_kernel": ON_GPU}, "factory": {"enable_liger_kernel": ON_GPU}}
PROGRAMS = {"raysft": (raysft, None)} | {
    f"{name}, {rows} rows": (start, Recipe(rows, False, options))
    for name, start, options in [
        ("Unsloth", peers.unsloth, {}),
        ("LLaMA-Factory", peers.llama_factory, LIGER["factory"]),
        ("ms-swift", peers.swift, LIGER["swift"]),
    ]
    for rows in (2, 4)
}


def write_rows(path, count):
    """All of one length, which spares the peers any padding. They share no prefix, and nearly
    every token is trained on."""
    chance, tokenizer = random.Random(count), tiny.make_tokenizer()
    words = [word for word in tiny.WORDS if len(tokenizer.encode(f" {word}")) == 1]

    def row(answer):
        texts = (" ".join(chance.choices(words, k=n)) for n in (8, 16, answer))
        turns = zip(("system", "user", "assistant"), texts, strict=True)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    def tokens(found):
        return len(
            tokenizer.encode(tokenizer.apply_chat_template(found["messages"], tokenize=False))
        )

    rows = []
    while len(rows) < count:
        if tokens(found := row(LENGTH - tokens(row(1)) + 1)) == LENGTH:
            rows.append(found)
    return tiny.write_jsonl(path, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", default="", metavar="PATTERN", help="Of the programs' names.")
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    model = write_model(
        LLAMA, options.folder / f"model-{options.layers or 'whole'}", options.layers
    )
    for name, (start, recipe) in PROGRAMS.items():
        if not re.search(options.only, name):
            continue
        shutil.rmtree(folder := options.folder / re.sub(r"\W+", "-", name), ignore_errors=True)
        folder.mkdir()
        job = {
            "output": folder,
            "model": {"path": model, "check_end_of_turn": False},
            "data": {
                "train": write_rows(folder / "train.jsonl", STEPS * BATCH),
                "validation": write_rows(folder / "validation.jsonl", 1),
                "max_length": LENGTH,
            },
            "lora": {"rank": 16, "alpha": 32},
            "train": {"steps": STEPS, "eval_every": STEPS, "global_batch": BATCH, "warmup": 0},
        }
        try:
            figures = watch(*start(load_config(job), recipe, folder), folder, STEPS, COLD_STEPS)
        except SystemExit as failure:  # Four rows at once may not fit.
            print(f"{name}: {failure}", flush=True)
            continue
        (folder / "figures.json").write_text(json.dumps(figures))
        print(
            f"{name}: {LENGTH * BATCH / figures['step_seconds']:,.0f} tokens/s, "
            f"{figures['peak_gib']:.1f} GiB, first step after {figures['first_step_seconds']:.0f} s, "
            f"step {COLD_STEPS} done after {figures['warm_seconds']:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
