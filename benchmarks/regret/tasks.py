"""Real tasks that do not saturate, in rows that are short enough for a CPU."""

import csv
import json
import random
import re
from itertools import pairwise
from pathlib import Path

from benchmarks.regret.small_model import small_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, VALIDATION_ROWS = 60, 4, 48
ROWS = STEPS * BATCH + VALIDATION_ROWS


def _shortest(pairs):
    return sorted(pairs, key=lambda pair: (len(pair[0]) + len(pair[1]), pair))[:ROWS]


def _restaurants(data):
    with (data / "e2e_devset.csv").open(newline="") as file:
        return [(row["mr"], row["ref"]) for row in csv.DictReader(file)]


def e2e(data):
    """From a restaurant's attributes to a description. Each prompt has its shortest reference."""
    longest_first = sorted(_restaurants(data), key=lambda pair: -len(pair[1]))
    return _shortest(dict(longest_first).items())


def alpaca(data):
    rows = json.loads((data / "alpaca_en_demo.json").read_text())
    prompts = (f"{row['instruction']}\n{row['input']}".strip() for row in rows)
    return _shortest(dict(zip(prompts, (row["output"] for row in rows), strict=True)).items())


def tool_calls(data):
    """From a request to the call that follows it. There are so few that training takes over two epochs."""
    rows = json.loads((data / "glaive_toolcall_en_demo.json").read_text())
    turns = (pair for row in rows for pair in pairwise(row["conversations"]))
    return _shortest(
        {a["value"]: b["value"] for a, b in turns if b["from"] == "function_call"}.items()
    )


def ratings(data):
    """Classification, from a description to the rating that it was written for."""
    found = ((ref, re.search(r"customer rating\[(.*?)]", mr)) for mr, ref in _restaurants(data))
    return _shortest(
        {
            ref: rating[1] if rating else "not rated" for ref, rating in found if len(ref) > 70
        }.items()
    )


TASKS = {task.__name__: task for task in (e2e, alpaca, tool_calls, ratings)}


def write_task(name: str, data: Path, folder: Path) -> Path:
    """Gives its config. `data` holds the public files.

    `small-NAME` is that task on the small model, and `NAME-2` has the seed 2, with another split.
    """
    small, task, seed = re.fullmatch(r"(small-)?(\w+)(?:-(\d+))?", name).groups()
    pairs = TASKS[task](data)
    random.Random(int(seed or 0)).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for split, part in (
        ("validation", pairs[:VALIDATION_ROWS]),
        ("train", pairs[VALIDATION_ROWS:]),
    ):
        turns = (
            [{"role": "user", "content": p}, {"role": "assistant", "content": a}] for p, a in part
        )
        lines = (json.dumps({"messages": messages}) + "\n" for messages in turns)
        (folder / f"{split}.jsonl").write_text("".join(lines))
    config = {
        "output": "runs",
        **({"seed": int(seed)} if seed else {}),
        "model": {
            "path": str(small_model(data, folder.parent / "small-model")) if small else MODEL
        },
        "data": {"train": "train.jsonl", "validation": "validation.jsonl"},
        "train": {"steps": STEPS, "global_batch": BATCH},
    }
    (file := folder / f"{name}.yaml").write_text(json.dumps(config))
    return file
