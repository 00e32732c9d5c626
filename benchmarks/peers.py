"""ms-swift, LLaMA-Factory and Unsloth, set up to do the same work as a raysft config."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainers.storage.model_files import download

# The peers need a number. No row of the benchmarks is as long.
NO_CUT = 2048
ON_GPU, TORCH = torch.cuda.is_available(), torch.__version__.partition("+")[0]
# They pin older libraries than ours, so each gets an environment of its own, with the same torch.
UNSLOTH, LLAMA_FACTORY = "unsloth==2026.10.9", "llamafactory==0.9.5"
ITS_NEEDS = [
    "accelerate==1.11.0", "datasets==4.0.0", "peft==0.18.1", "transformers==5.6.0", "trl==0.24.0",
    "torchdata==0.11.0", "tyro<0.9", "av<=16", "einops", "fire", "matplotlib", "omegaconf", "pillow",
    "protobuf", "pydantic", "scipy", "sentencepiece", "tiktoken",
]  # fmt: skip
# What raysft tells glibc by itself on CPU. The peers gain from it as much.
KEPT_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(2**26),
}


@dataclass(frozen=True)
class Recipe:
    """`rows` is the micro-batch. The defaults are what both projects' LoRA examples use."""

    rows: int = 1
    recompute: bool = True
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)


def swift(config, recipe, folder):
    """A command and its environment."""
    options = {
        "model": folder_of(config.model.path), "model_type": "llama",
        "template": "chatml", "check_model": False, "tuner_type": "lora", "target_modules": "all-linear",
        "torch_dtype": "bfloat16" if ON_GPU else "float32", "max_length": config.data.max_length or NO_CUT,
        "dataset": config.data.train[0], "val_dataset": config.data.validation[0],
        "gradient_checkpointing": recipe.recompute, "eval_steps": config.train.steps,
        **_trainer_options(config, recipe, folder),
    }  # fmt: skip
    flags = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
    return [sys.executable, "-m", "swift.cli.main", "sft", *flags], {"USE_HF": "1", **recipe.env}


def llama_factory(config, recipe, folder):
    tags = {
        "role_tag": "role",
        "content_tag": "content",
        "user_tag": "user",
        "assistant_tag": "assistant",
        "system_tag": "system",
    }
    layout = {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    files = {"train": config.data.train[0], "validation": config.data.validation[0]}
    described = {name: {"file_name": str(path), **layout} for name, path in files.items()}
    options = {
        "model_name_or_path": str(_in_compute_dtype(config.model.path, folder.parent / "float32")), "stage": "sft",
        "do_train": True, "finetuning_type": "lora", "lora_target": "all", "template": "smollm2",
        "dataset_dir": str(folder), "dataset": "train", "eval_dataset": "validation",
        "cutoff_len": config.data.max_length or NO_CUT, "disable_gradient_checkpointing": not recipe.recompute,
        "overwrite_cache": True, "overwrite_output_dir": True, **_trainer_options(config, recipe, folder),
    }  # fmt: skip
    (folder / "dataset_info.json").write_text(json.dumps(described))
    (folder / "job.yaml").write_text(yaml.safe_dump(options))
    command = _llama_factory_at(folder.parent / "llama-factory-env")
    return [command, "train", folder / "job.yaml"], recipe.env


def unsloth(config, recipe, folder):
    """It needs a GPU."""
    job = {
        "model": str(folder_of(config.model.path)), "dataset": str(config.data.train[0]),
        "max_length": config.data.max_length or NO_CUT, "gradient_checkpointing": recipe.recompute,
        **_trainer_options(config, recipe, folder),
    }  # fmt: skip
    python = (environment := folder.parent / "unsloth-env") / "bin" / "python"
    if not python.exists():
        _install(environment, UNSLOTH, f"torch=={TORCH}")
    script = Path(__file__).with_name("unsloth_job.py")
    own = {
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": str(environment / "cache"),
    }
    return [python, script, json.dumps(job)], own | recipe.env


def _trainer_options(config, recipe, folder):
    train, lora = config.train, config.lora
    return {
        "use_cpu": not ON_GPU, "bf16": ON_GPU, "fp16": False, "seed": config.seed,
        "lora_rank": lora.rank, "lora_alpha": int(lora.alpha), "lora_dropout": 0.0,
        "learning_rate": train.lr, "lr_scheduler_type": train.schedule, "max_steps": train.steps,
        "warmup_ratio" if 0 < train.warmup < 1 else "warmup_steps": train.warmup % 1 or int(train.warmup),
        "weight_decay": train.weight_decay, "adam_beta2": train.betas[1],
        "per_device_train_batch_size": recipe.rows, "per_device_eval_batch_size": recipe.rows,
        "gradient_accumulation_steps": train.global_batch // recipe.rows, "save_steps": train.steps,
        "logging_steps": 1, "dataloader_num_workers": 0, "report_to": "none",
        "output_dir": str(folder / "output"), **recipe.options,
    }  # fmt: skip


def folder_of(model):
    return Path(model) if Path(model).is_dir() else download(model, None, weights=True)


def _in_compute_dtype(model, copy):
    """LLaMA-Factory computes in the files' own dtype, and bfloat16 is many times slower on most CPUs."""
    if ON_GPU:
        return folder_of(model)
    if not (copy / "tokenizer.json").exists():
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).save_pretrained(copy)
        AutoTokenizer.from_pretrained(model).save_pretrained(copy)
    return copy


def _llama_factory_at(environment):
    command = environment / "bin" / "llamafactory-cli"
    if not command.exists():
        _install(environment, f"torch=={TORCH}")
        _install(environment, *ITS_NEEDS, *["liger-kernel"] * ON_GPU)
        # It imports torchaudio, which text does not use and which has no build for every torch.
        next(environment.glob("lib/*/site-packages")).joinpath("torchaudio.py").touch()
        _install(environment, "--no-deps", LLAMA_FACTORY)
    return command


def _install(environment, *wanted):
    if not environment.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin" / "pip", "install", "--quiet", *wanted], check=True)


def environment(extra):
    return {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **extra}
