"""`raysft plan` against published GPU runs.

    python -m benchmarks.published_memory FOLDER

FOLDER holds a folder for each model below, with its config.json. All runs were LoRA with micro-batch
1, bfloat16 and recompute.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from orchestrator import plan


@dataclass(frozen=True)
class Run:
    model: str
    setup: str
    overrides: list[str]
    gib: float
    """What it took; or, where only a verdict was published, what its GPUs had."""
    fits: bool | None = None


NF4, ZERO_3 = "model.quantize=nf4", "parallel={engine: deepspeed, zero: 3, workers: %d}"
V4 = ["lora.rank=16", "data.max_length=512", "parallel.engine=megatron", "parallel.ep=8"]
RUNS = [
    Run("qwen3-4b", "1 GPU, rank 8, length 512", ["data.max_length=512"], 8.1),
    Run(
        "qwen3.6-35b-a3b-text",
        "ZeRO-3 on 8, rank 8 on attention, length 256",
        [ZERO_3 % 8, "lora.targets=attention", "data.max_length=256"],
        16.13,
    ),
    Run("deepseek-v4-flash", "EP 8, rank 16, length 512", V4, 85.74),
    Run(
        "deepseek-v4-flash",
        "PP 2 x EP 8",
        [*V4, "parallel.pp=2", "parallel.layout=Et*22|t*21L"],
        43.69,
    ),
]
VERDICTS = [
    Run("qwen3-30b-a3b", "1 GPU", [], 44.4, fits=False),
    Run(
        "qwen3-30b-a3b",
        "1 GPU, NF4 but for experts",
        [NF4, "model.quantize_experts=false"],
        44.4,
        fits=False,
    ),
    Run("llama-70b", "DDP", ["parallel.workers=8"], 64, fits=False),
    Run("llama-70b", "DDP, NF4", ["parallel.workers=8", NF4], 64, fits=True),
    Run("llama-70b", "ZeRO-3 on 16", [ZERO_3 % 16], 64, fits=True),
    Run(
        "llama-70b", "FSDP on 16, NF4", ["parallel={engine: fsdp, workers: 16}", NF4], 64, fits=True
    ),
]


def planned(folder: Path, run: Run) -> dict:
    config = {
        "model": {"path": folder / run.model},
        "data": {"train": "unread.jsonl", "max_length": 2048},
        "train": {"micro_batch": 1, "recompute": True, "global_batch": 16},
    }
    return plan(config, run.overrides, gpu_memory=None if run.fits is None else run.gib)


def main(folder: Path) -> None:
    rows = ["| Model | Set-up | Published | Planned | Error |", "| --- | --- | --- | --- | --- |"]
    for run in RUNS + VERDICTS:
        found = planned(folder, run)
        gib = found["memory_gib"]
        if run.fits is None:
            published, error = f"{run.gib} GiB", f"{gib / run.gib - 1:+.1%}"
        else:
            published = f"{'Fits' if run.fits else 'Out of memory'} in {run.gib}"
            error = "Agrees" if found["fits"] is run.fits else "Disagrees"
        rows.append(f"| {run.model} | {run.setup} | {published} | {gib:.2f} GiB | {error} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
