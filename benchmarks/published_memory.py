"""`raysft plan` against published GPU runs.

    python benchmarks/published_memory.py FOLDER

FOLDER holds a folder for each model below, with its config.json. All runs were LoRA with micro-batch
1, bfloat16 and recompute.
"""

import sys
from pathlib import Path

from orchestrator import plan

V4 = ["lora.rank=16", "data.max_length=512", "parallel.engine=megatron"]
RUNS = [
    ("qwen3-4b", "1 GPU, rank 8, length 512", ["data.max_length=512"], 8.1),
    ("deepseek-v4-flash", "EP 8, rank 16, length 512", [*V4, "parallel.ep=8"], 85.74),
    ("deepseek-v4-flash", "PP 2 x EP 8", [*V4, "parallel.ep=8", "parallel.pp=2"], 43.69),
]


def main(folder: Path) -> None:
    rows = ["| Model | Set-up | Published | Planned | Error |", "| --- | --- | --- | --- | --- |"]
    for model, described, overrides, published in RUNS:
        config = {
            "model": {"path": folder / model},
            "data": {"train": "unread.jsonl"},
            "train": {"micro_batch": 1, "recompute": True, "global_batch": 16},
        }
        planned = plan(config, overrides)["memory_gib"]
        error = planned / published - 1
        rows.append(
            f"| {model} | {described} | {published} GiB | {planned:.2f} GiB | {error:+.1%} |"
        )
    print("\n".join(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
