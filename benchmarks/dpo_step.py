"""A DPO step of raysft against one of TRL's DPOTrainer, on the same pairs and the same CPU cores.

    python -m benchmarks.dpo_step FOLDER DPO_EN_DEMO_JSON

Both train LoRA of rank 8 on every linear layer, in float32, without gradient checkpointing, and with the
reference's log-probabilities computed beforehand, which is not timed. TRL runs with each of two batch
sizes, and its faster one counts. Neither runs under Ray.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from benchmarks.without_ray import OwnProcess
from orchestrator import events, load_config
from orchestrator.workflows.train import train_run
from tests.support.tiny import read_jsonl, write_jsonl
from trainers.batching.order import rows_of_step

MODEL, BATCH, STEPS, SEED = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 3, 42
ROWS = BATCH * STEPS
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
PROMPT_WORDS, ANSWER_WORDS = 400, 20


def as_they_are(rows: list[Any]) -> list[Any]:
    def turn(given: dict[str, str]) -> dict[str, str]:
        return {"role": ROLES[given["from"]], "content": given["value"]}

    return [
        {"prompt": list(map(turn, row["conversations"]))}
        | {side: [turn(row[side])] for side in ("chosen", "rejected")}
        for row in rows[:ROWS]
    ]


def with_long_prompts(rows: list[Any]) -> list[Any]:
    """A passage and a short answer, as in summaries and retrieval. No two share a passage."""
    words = iter(" ".join(row["chosen"]["value"] for row in rows).split())

    def turn(role: str, count: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(next(words) for _ in range(count))}]

    return [
        {"prompt": turn("user", PROMPT_WORDS)}
        | {side: turn("assistant", ANSWER_WORDS) for side in ("chosen", "rejected")}
        for _ in range(ROWS)
    ]


def raysft(pairs: list[Any], folder: Path) -> tuple[list[float], list[float]]:
    """Each step's seconds, and its loss."""
    data = {"train": write_jsonl(folder / "train.jsonl", pairs)}
    data["validation"] = write_jsonl(folder / "validation.jsonl", pairs[:1])
    train = {"objective": "dpo", "steps": STEPS, "global_batch": BATCH, "eval_every": STEPS}
    train |= {"schedule": "constant", "warmup": 0, "recompute": False}
    config = load_config({"output": folder, "model": {"path": MODEL}, "data": data, "train": train})
    with events.muted():
        train_run(config, OwnProcess, must_learn=False, report=None)
    steps = [line for line in read_jsonl(folder / "run/metrics.jsonl") if "loss" in line]
    return [line["step_seconds"] for line in steps], [line["loss"] for line in steps]


def trl(pairs: list[Any], folder: Path, micro_batch: int) -> tuple[list[float], list[float]]:
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from trl import DPOConfig, DPOTrainer

    seconds: list[float] = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds[-1] += time.perf_counter()

    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.manual_seed(SEED)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    settings = DPOConfig(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        max_length=None,
        precompute_ref_log_probs=True,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    order = [row for step in range(1, STEPS + 1) for row in rows_of_step(step, ROWS, BATCH, SEED)]
    trainer = DPOTrainer(
        model,
        args=settings,
        train_dataset=Dataset.from_list([pairs[row] for row in order]),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        callbacks=[Timer()],
    )
    trainer.train()
    return seconds, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main(folder: str, demo_file: str) -> None:
    rows, lines = json.loads(Path(demo_file).read_text()), []
    for name, pairs in {
        "long prompts": with_long_prompts(rows),
        "as they are": as_they_are(rows),
    }.items():
        (home := Path(folder, name)).mkdir(parents=True)
        runs = {"TRL, one pair at a time": trl(pairs, home, 1), "raysft": raysft(pairs, home)}
        runs["TRL, both pairs at once"] = trl(pairs, home, BATCH)
        for tool, (seconds, losses) in runs.items():
            mean, ours = statistics.fmean(seconds), statistics.fmean(runs["raysft"][0])
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            lines.append(f"| {name} | {tool} | {mean:.1f} s | {mean / ours:.2f} | {each} |")
    print(
        "| Pairs | Tool | Step time | Relative to raysft | Losses |",
        "| --- " * 5 + "|",
        *lines,
        sep="\n",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
