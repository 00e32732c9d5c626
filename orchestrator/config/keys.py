"""Dotted keys: walking a tree by them, listing the schema's, and suggesting the nearest."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from orchestrator.config.blind_test_section import FieldRule
from orchestrator.config.data_section import Source
from orchestrator.config.schema import Config
from orchestrator.config.values import Section

SOURCE_KEYS = ("data.train", "data.validation", "data.test", "blind_test.regression")
# The names within these are the user's own.
OPEN_KEYS = (
    "env", "model.template_args", "parallel.labels", "parallel.deepspeed", "parallel.megatron",
)  # fmt: skip
# What other trainers call our keys.
OTHER_NAMES = {
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "batch_size": "train.global_batch",
    "gradient_accumulation_steps": "train.global_batch",
    "per_device_train_batch_size": "train.micro_batch",
    "gradient_checkpointing": "train.recompute",
    "warmup_ratio": "train.warmup",
    "warmup_steps": "train.warmup",
    "eval_steps": "train.eval_every",
    "r": "lora.rank",
    "target_modules": "lora.targets",
    "cutoff_len": "data.max_length",
    "val": "data.validation",
    "output_dir": "output",
    "report_to": "tracking",
    "lr_scheduler": "train.schedule",
    "lr_scheduler_type": "train.schedule",
    "min_lr": "train.min_lr_ratio",
    "cosine_min_lr_ratio": "train.min_lr_ratio",
    "num_epochs": "train.epochs",
    "save_steps": "train.eval_every",
    "save_total_limit": "train.keep_checkpoints",
    "lora_r": "lora.rank",
    "base_model": "model.path",
    "model_name_or_path": "model.path",
    "adapter_name_or_path": "model.adapter",
    "lora_model_dir": "model.adapter",
    "load_in_4bit": "model.quantize",
    "quantization_bit": "model.quantize",
    "bf16": "model.dtype",
    "fp16": "model.dtype",
    "chat_template": "model.template",
    "dataset": "data.train",
    "datasets": "data.train",
    "sequence_len": "data.max_length",
    "max_seq_length": "data.max_length",
    "val_size": "data.validation_fraction",
    "val_set_size": "data.validation_fraction",
    "default_system": "data.system",
    "stage": "train.objective",
    "rlhf_type": "train.objective",
    "pref_beta": "train.beta",
    "rate": "train.lr",
    "use_dora": "lora.dora",
    "peft_use_dora": "lora.dora",
    "use_rslora": "lora.rslora",
    "loraplus_lr_ratio": "lora.plus_ratio",
    "lorap_lr_ratio": "lora.plus_ratio",
    "neftune_noise_alpha": "train.neftune_alpha",
    "optim": "train.optimizer",
    "train_on_prompt": "train.on_prompts",
    "train_on_inputs": "train.on_prompts",
    "eval_strategy": "train.eval_every",
    "evals_per_epoch": "train.eval_every",
    "tokens": "model.special_tokens",
    "new_special_tokens": "model.special_tokens",
    "add_special_tokens": "model.special_tokens",
    "max_samples": "data.train.sample",
    "use_wandb": "tracking.wandb",
    "wandb_project": "tracking.project",
    "wandb_entity": "tracking.workspace",
    "use_mlflow": "tracking.mlflow",
    "mlflow_experiment_name": "tracking.project",
    "run_name": "name",
    "micro_batch_size": "train.micro_batch",
    "early_stopping_patience": "train.patience",
}
# What other trainers have a key for, and raysft has none.
NO_KEYS = {
    r"pissa\w*|loftq\w*|use_galore|use_badam": "raysft trains LoRA, DoRA or all weights.",
    r"(use_)?unsloth\w*|torch_compile": "raysft chooses and compiles its kernels by itself.",
    r"group_by_length|pad_to_sequence_len": "raysft packs rows, so none is padded.",
    r"logging_steps": "raysft logs every step.",
    r"(sample_|neat_)?packing|flash_att\w+|\w*liger\w*": "raysft packs rows and chooses kernels by itself.",
    r"overwrite_output_dir": "`raysft train --replace` starts a run over.",
    r"resume_from_checkpoint": "The same command again resumes a run.",
}


class Conflict(Exception):
    """A key's value that another key rules out. Whoever catches it knows the file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def section_of(field: FieldInfo) -> type[Section] | None:
    kinds = () if get_origin(field.annotation) is dict else get_args(field.annotation)
    for kind in (field.annotation, *kinds):
        if isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Section):
            return kind
    return None


def known_keys(
    section: type[Section] = Config, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := section_of(field):
            yield from known_keys(inner, f"{prefix}{name}.")


def is_known(dotted: str) -> bool:
    dotted = dotted.removeprefix("sweep.space.")
    if dotted.startswith("blind_test.fields."):
        _, _, _, *rule = dotted.split(".")
        return not rule or rule[-1] in FieldRule.model_fields
    return bool(_field_of(dotted)) or dotted.startswith(tuple(f"{key}." for key in OPEN_KEYS))


def _field_of(dotted: str) -> FieldInfo | None:
    sources = (pair for split in SOURCE_KEYS for pair in known_keys(Source, f"{split}."))
    return dict([*known_keys(), *sources]).get(dotted)


def takes_whole_numbers(dotted: str) -> bool:
    def whole(kind: Any) -> bool:
        return kind is int or any(map(whole, get_args(kind)))

    return (field := _field_of(dotted)) is not None and whole(field.annotation)


def advice_on(unknown: str) -> str:
    leaf = unknown.lower().replace("-", "_").rpartition(".")[2]
    reasons = (f"Remove it. {why}" for keys, why in NO_KEYS.items() if re.fullmatch(keys, leaf))
    return next(reasons, None) or f"Did you mean {nearest_key(unknown)}?"


def nearest_key(unknown: str) -> str:
    parent, _, leaf = unknown.lower().replace("-", "_").rpartition(".")
    if parent.startswith("blind_test.fields."):
        return f"{parent}.{difflib.get_close_matches(leaf, FieldRule.model_fields, 1, 0)[0]}"
    if leaf in OTHER_NAMES:
        return OTHER_NAMES[leaf]

    def likeness(key: str) -> float:
        key_parent, _, key_leaf = key.rpartition(".")
        ratio = max(difflib.SequenceMatcher(None, leaf, name).ratio() for name in (key_leaf, key))
        swapped = sorted(leaf) == sorted(key_leaf)
        return max(ratio, 0.9 * swapped) + 0.2 * (key_parent == parent)

    return max((key for key, _ in known_keys()), key=likeness)


def lookup(tree: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        tree = tree.get(part) if isinstance(tree, Mapping) else None
    return tree


def assign(tree: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, leaf = dotted.split(".")
    for part in parents:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    tree[leaf] = value


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
