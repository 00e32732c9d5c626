"""The memory and speed that `raysft train` plans for, against what it takes, on this machine's GPUs.

    python -m benchmarks.gpu_memory FOLDER

It adds a line to FOLDER/cases.jsonl for each case. The models have published shapes and random
weights, and take up to 30 GiB of FOLDER. Cards under 64 GiB get fewer of their layers.
"""

import json
import os
import random
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig

GPUS = torch.cuda.device_count()
if GPUS:  # Before the pool reads it.
    os.environ["RAYSFT_TEST_DEVICE"] = "cuda"

from benchmarks.shapes import DENSE, EXPERTS, LINEAR, write_model  # noqa: E402
from orchestrator import InputError, RunFailed, load_config, plan  # noqa: E402
from orchestrator.workflows.train import train_run  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.gloo import GlooPool, end_groups  # noqa: E402
from tests.support.runs import Run  # noqa: E402

LAYERS = {DENSE: 36, EXPERTS: 12, LINEAR: 16}
# Without a GPU, tiny models on two CPU workers go the same way.
WORKERS, LENGTH = (min(GPUS, 8), 2048) if GPUS else (2, 64)
ROWS_A_WORKER, STEPS, FULL_SIZE_FROM_GIB = 4, 4, 64
CASES = [
    ("DDP", DENSE, []),
    ("FSDP2", DENSE, ["parallel.engine=fsdp"]),
    ("ZeRO-3", DENSE, ["parallel.engine=deepspeed", "parallel.zero=3"]),
    ("DDP", LINEAR, []),
    ("DDP", EXPERTS, []),
    ("Recompute", DENSE, ["train.recompute=true"]),
    ("QLoRA", DENSE, ["model.quantize=nf4"]),
    ("Megatron", EXPERTS, ["parallel.engine=megatron", f"parallel.ep={2 - WORKERS % 2}"]),
]


def card_gib():
    return min(torch.cuda.get_device_properties(n).total_memory for n in range(GPUS)) / 2**30


class ThisMachine(GlooPool):
    """The real workers, on NCCL, kept from case to case so that none waits for their imports."""

    def __init__(self, *given, **named):
        super().__init__(*given, **named)
        if GPUS:
            self.hardware = replace(self.hardware, memory_gib=card_gib())


def write_data(home):
    chance = random.Random(0)
    rows = [
        tiny.chat(*(" ".join(chance.choices(tiny.WORDS, k=n)) for n in (LENGTH // 4, LENGTH)))
        for _ in range(ROWS_A_WORKER * WORKERS + 1)
    ]
    return {
        "train": tiny.write_jsonl(home / "train.jsonl", rows[1:]),
        "validation": tiny.write_jsonl(home / "validation.jsonl", rows[:1]),
        "max_length": LENGTH,
    }


def measure(config):
    record = train_run(config, ThisMachine, must_learn=False, report=None).document()
    run, found = Run(config.output / config.name), record["performance"]
    seconds = statistics.median(run.curve("step_seconds")[1:])
    return {
        "rows_at_once": record["plan"]["micro_batch"],
        "recompute": record["plan"]["recompute"],
        "planned_gib": found["predicted_memory_gib"],
        "peak_gib": found["peak_memory_gib"],
        "step_seconds": seconds,
        "tokens_per_second": run.curve("tokens")[-1] / seconds,
        "estimated_tokens_per_second": plan(config, gpu_memory=ThisMachine().hardware.memory_gib)[
            "estimated_tokens_per_second"
        ],
        "warnings": [warning for warning in record["warnings"] if "slower" in warning],
    }


def main(home):
    home.mkdir(parents=True, exist_ok=True)
    data = write_data(home)
    for number, (setup, name, overrides) in enumerate(CASES):
        if setup == "Megatron":
            end_groups()  # It starts workers of its own, which need the cards.
        share = min(1, card_gib() / FULL_SIZE_FROM_GIB) if GPUS else 0
        model = write_model(name, home / name, max(2, round(LAYERS[name] * share)))
        size = f"{AutoConfig.from_pretrained(model).num_hidden_layers} layers" if GPUS else "tiny"
        job = {
            "output": home,
            "name": f"run-{number}",
            "model": {"path": model, "check_end_of_turn": False},
            "data": data,
            "train": {"steps": STEPS, "eval_every": STEPS, "global_batch": ROWS_A_WORKER * WORKERS},
            "parallel": {"workers": WORKERS},
        }
        shutil.rmtree(home / job["name"], ignore_errors=True)
        line = {"model": f"{name}, {size}", "setup": setup, "workers": WORKERS}
        try:
            line |= measure(load_config(job, overrides))
        except (InputError, RunFailed) as error:
            # Transformer Engine is not in the extras, so most machines cannot try Megatron.
            lacking = isinstance(error, InputError) and setup == "Megatron"
            line["refused" if lacking else "failed"] = str(error)
        print(line, flush=True)
        with (home / "cases.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
    end_groups()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
