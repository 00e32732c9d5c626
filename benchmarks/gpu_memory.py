"""The memory that `raysft train` plans for, against its peak, on one GPU.

    python -m benchmarks.gpu_memory FOLDER

The models have published shapes and random weights, and take 25 GiB of FOLDER.
"""

import gc
import random
import shutil
import statistics
import sys
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.without_ray import OwnProcess
from orchestrator import InputError, RunFailed, train
from tests.support.runs import Run
from tests.support.tiny import WORDS, chat, make_tokenizer, write_jsonl
from trainers.ranks import Ranks, file_store, join

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
SHAPES = {
    "Qwen3-4B": {
        "model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36,
        "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
    },
    "Qwen3-30B-A3B, 12 layers": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 12,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
    },
}  # fmt: skip
DENSE, EXPERTS = SHAPES
CASES = [
    (DENSE, []),
    (EXPERTS, []),
    (DENSE, ["train.recompute=true"]),
    (DENSE, ["model.quantize=nf4"]),
    (DENSE, ["parallel.engine=fsdp"]),
    (DENSE, ["parallel.engine=deepspeed", "parallel.zero=3"]),
]
LENGTH, BATCH, STEPS = 2048, 16, 4


def write_model(name, folder):
    if not (folder / "tokenizer.json").exists():
        with torch.device("cuda"):
            config = AutoConfig.for_model(**SHAPES[name], **QWEN3)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder, save_original_format=False)
        make_tokenizer().save_pretrained(folder)
    return folder


def main(home):
    home.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    rows = [
        chat(*(" ".join(chance.choices(WORDS, k=words)) for words in (LENGTH // 4, LENGTH)))
        for _ in range(BATCH + 1)
    ]
    data = {
        "train": write_jsonl(home / "train.jsonl", rows[1:]),
        "validation": write_jsonl(home / "validation.jsonl", rows[:1]),
        "max_length": LENGTH,
    }
    alone = Ranks(0, 1, 1, torch.device("cuda:0"))
    join(alone, file_store(alone, str(home / "store")))
    for number, (name, overrides) in enumerate(CASES):
        config = {
            "output": home,
            "name": f"run-{number}",
            "model": {"path": write_model(name, home / f"model-{list(SHAPES).index(name)}")},
            "data": data,
            "train": {"steps": STEPS, "eval_every": STEPS, "global_batch": BATCH},
        }
        shutil.rmtree(home / config["name"], ignore_errors=True)
        gc.collect()
        try:
            with mock.patch("orchestrator.run.training.Pool", OwnProcess):
                record = train(config, overrides)
        except (InputError, RunFailed) as error:
            print(f"= {name} {' '.join(overrides)}: {error}", flush=True)
            continue
        run, plan, found = Run(home / config["name"]), record["plan"], record["performance"]
        print(
            f"= {name} {' '.join(overrides)}: {plan['micro_batch']} rows at once, "
            f"planned {found['predicted_memory_gib']:.1f} GiB, peak {found['peak_memory_gib']:.1f}, "
            f"reserved {torch.cuda.max_memory_reserved() / 2**30:.1f}, "
            f"{run.curve('tokens')[-1] / statistics.median(run.curve('step_seconds')[1:]):,.0f} tokens/s",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
