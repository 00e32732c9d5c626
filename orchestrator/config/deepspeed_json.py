"""A user's own DeepSpeed JSON: what we take over from it, what conflicts, and what passes through."""

import json
import math
from typing import Any

from orchestrator.config.keys import Conflict, assign, flattened, lookup
from orchestrator.config.schema import Config, ParallelSection

ADOPTED = {
    "zero_optimization.stage": "zero",
    "zero_optimization.offload_optimizer.device": "offload_optimizer",
    "zero_optimization.offload_param.device": "offload_parameters",
    "zero_optimization.offload_optimizer.nvme_path": "nvme_path",
    "zero_optimization.offload_param.nvme_path": "nvme_path",
}
# These must say "auto" or agree with the config, which alone decides the result.
MIRRORED = {
    "train_batch_size": "train.global_batch",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_clipping": "train.max_grad_norm",
    "optimizer.params.lr": "train.lr",
    "optimizer.params.betas": "train.betas",
    "optimizer.params.eps": "train.eps",
    "optimizer.params.weight_decay": "train.weight_decay",
    "scheduler.params.warmup_max_lr": "train.lr",
    "scheduler.params.warmup_num_steps": "train.warmup",
    "scheduler.params.total_num_steps": "train.steps",
}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
PRECISIONS = {"fp16.enabled": "float16", "bf16.enabled": "bfloat16", "bfloat16.enabled": "bfloat16"}
OURS = ("optimizer", "scheduler", "train_batch_size", "bfloat16")
# They spread the model in ways that our loss and checkpoints don't follow.
UNSUPPORTED = (
    "tensor_parallel",
    "expert_parallel",
    "pipeline",
    "sequence_parallel_size",
    "elasticity",
)
# They would round what the model keeps in float32, or choose it otherwise than on other engines.
ROUNDING = ("torch_autocast.enabled", "data_types.buffer_dtype", "data_types.keep_in_fp32_modules")


def adopt_deepspeed_json(config: Config) -> ParallelSection:
    """The parallel section with the JSON's stage and offloads in it."""
    given = without_auto(config.parallel.deepspeed or {})
    ours = config.model_dump(mode="json")
    parallel = ours["parallel"]
    for theirs, key in ADOPTED.items():
        if theirs not in given:
            continue
        value = None if given[theirs] == "none" else given[theirs]
        if key == "nvme_path" and given.get(theirs.replace("nvme_path", "device")) != "nvme":
            continue
        if key == "zero" and value not in (1, 2, 3):
            raise _conflict(f"{theirs} is {value}; use 1, 2 or 3, or parallel.engine=ddp for none.")
        if parallel[key] not in (None, value):
            raise _disagreement(theirs, given[theirs], f"parallel.{key}", parallel[key])
        parallel[key] = value
    for theirs, key in MIRRORED.items():
        if theirs in given and not _same(given[theirs], lookup(ours, key)):
            raise _disagreement(theirs, given[theirs], key, lookup(ours, key))
    _check_the_rest(given, config)
    return ParallelSection.model_validate(parallel)


def passed_through(parallel: ParallelSection) -> dict[str, Any]:
    """What DeepSpeed gets of the JSON. An "auto" is left out, so our value stands in its place."""
    options: dict[str, Any] = {}
    unused = [
        theirs.removesuffix("device")
        for theirs, key in ADOPTED.items()
        if theirs.endswith("device") and getattr(parallel, key) is None
    ]
    for key, value in without_auto(parallel.deepspeed or {}).items():
        if key.split(".")[0] not in OURS and not key.startswith(tuple(unused)):
            assign(options, key, value)
    return options


def _check_the_rest(given: dict[str, Any], config: Config) -> None:
    train, dtype = config.train, config.model.dtype
    for key, value in given.items():
        if key.split(".")[0] in UNSUPPORTED:
            raise _conflict(f"{key} is not supported; remove it.")
        if key in ROUNDING and value not in (None, False, "fp32"):
            raise _conflict(
                f"{key} is {json.dumps(value)}, but model.dtype and the model itself decide what "
                "runs in float32; remove it."
            )
        if key in PRECISIONS and bool(value) != (dtype == PRECISIONS[key]):
            undecided = dtype == "auto" and not value and key == "fp16.enabled"
            if not undecided:
                raise _disagreement(key, value, "model.dtype", dtype)
    if (kind := str(given.get("optimizer.type", "AdamW"))).lower() not in ("adamw", "adam"):
        raise _conflict(
            f"optimizer.type is {kind}, and raysft trains with AdamW; remove `optimizer`."
        )
    if "scheduler.type" in given and SCHEDULES.get(str(given["scheduler.type"])) != train.schedule:
        raise _disagreement(
            "scheduler.type", given["scheduler.type"], "train.schedule", train.schedule
        )
    if (accumulation := given.get("gradient_accumulation_steps")) is not None:
        rows = (train.micro_batch or 0) * config.parallel.workers
        if not rows or not _same(accumulation, train.global_batch / rows):
            raise _conflict(
                f"gradient_accumulation_steps is {accumulation}, but it follows from "
                'train.global_batch, train.micro_batch and parallel.workers. Set it to "auto".'
            )


def without_auto(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flattened(options).items() if value != "auto"}


def _same(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, int | float) and isinstance(ours, int | float | None):
        return math.isclose(theirs, ours or 0)
    return bool(theirs == ours)


def _conflict(problem: str) -> Conflict:
    return Conflict("parallel.deepspeed", problem)


def _disagreement(theirs: str, value: Any, key: str, ours: Any) -> Conflict:
    return _conflict(
        f"{theirs} is {json.dumps(value)}, but {key} is {json.dumps(ours)}. "
        f'Make them agree, or set {theirs} to "auto".'
    )
