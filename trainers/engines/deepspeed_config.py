"""The JSON that DeepSpeed gets: our defaults, the user's options over them, and what must hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trainers.engines.base import FIRST_LOSS_SCALE, LOSS_SCALE_WINDOW
from trainers.job import DEEPSPEED_BUCKET, LARGE_LAYER, EngineSpec
from trainers.modeling.coverage import element_count
from trainers.modeling.module_map import map_modules


@dataclass(frozen=True)
class Sizes:
    """In elements."""

    width: int
    largest_layer: int
    trained: int

    @classmethod
    def of(cls, model: PreTrainedModel, trained: Iterable[nn.Parameter]) -> "Sizes":
        layers = map(model.get_submodule, map_modules(model).layers)
        return cls(
            model.config.get_text_config().hidden_size,
            max(_elements(layer.parameters()) for layer in layers),
            _elements(trained),
        )


def deepspeed_config(
    spec: EngineSpec,
    dtype: torch.dtype,
    device: torch.device,
    sizes: Sizes,
    max_grad_norm: float | None,
) -> dict[str, Any]:
    tunable = {
        "zero_optimization": _zero_options(spec, device, sizes),
        # Left to itself, DeepSpeed sums and reduces gradients in the model's dtype.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # Otherwise ZeRO-1 holds all gradients in bfloat16 too.
        "bf16": {"immediate_grad_update": True},
        "fp16": {
            "initial_scale_power": int(math.log2(FIRST_LOSS_SCALE)),
            "loss_scale_window": LOSS_SCALE_WINDOW,
            "hysteresis": 1,
        },
    }
    ours: dict[str, Any] = {
        # The loop decides where a step ends, and weighs each batch by the objective's denominator.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm or 0.0,
        "fp16": {"enabled": dtype == torch.float16},
        "bf16": {"enabled": dtype == torch.bfloat16},
        # It does this only under ZeRO-3 with no offload; the engine does it for all.
        "data_types": {"keep_in_fp32_modules": []},
        # torch's fused AdamW runs on the CPU too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
    if spec.zero == 2 and dtype != torch.float32:
        # Either way is one all-reduce, but the other divides by the ranks before it leaves half.
        ours["zero_optimization"] = {"reduce_scatter": False}
    return _merged(_merged(tunable, spec.deepspeed_options), ours)


def _zero_options(spec: EngineSpec, device: torch.device, sizes: Sizes) -> dict[str, Any]:
    on_cpu = device.type == "cpu"
    bucket = min(DEEPSPEED_BUCKET, max(sizes.trained // 4, 1024))
    zero: dict[str, Any] = {"stage": spec.zero, "reduce_bucket_size": bucket}
    if spec.zero == 3:
        # On CPU the cores that would overlap a prefetch are the ones computing.
        zero["stage3_prefetch_bucket_size"] = 0 if on_cpu else sizes.largest_layer
        # Every module's call fetches one more bucket, up to this: the running layer and the next.
        # A little less, as it stops only after a whole tensor, which may be a third layer's experts.
        zero["stage3_max_live_parameters"] = int(1.98 * sizes.largest_layer)
        zero["stage3_allgather_sequential"] = sizes.largest_layer > LARGE_LAYER
        zero["stage3_param_persistence_threshold"] = 10 * sizes.width
        # Otherwise up to a billion parameters stay gathered from forward to backward.
        zero["stage3_max_reuse_distance"] = 0
    else:
        zero["allgather_bucket_size"] = bucket + bucket % 2  # It must be even.
    offloads = {
        "offload_optimizer": spec.offload_optimizer,
        "offload_param": spec.offload_parameters,
    }
    for key, target in offloads.items():
        if target:
            zero[key] = {"device": target, "pin_memory": not on_cpu}
        if target == "nvme":
            zero[key]["nvme_path"] = str(spec.nvme_path)
    return zero


def _elements(parameters: Iterable[nn.Parameter]) -> int:
    return sum(map(element_count, parameters))


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged
