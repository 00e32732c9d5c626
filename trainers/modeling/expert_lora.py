"""LoRA on fused experts, as two thin products beside the frozen one.

PEFT adds B@A to every expert's weights at each forward. That holds a second copy of all experts
for backward, on every rank, and in bfloat16 rounds small updates away. The tensors are the same.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import PreTrainedModel

from trainers.distributed.expert_parallel import mesh_of_experts
from trainers.distributed.shards import from_shards, local, own_shard
from trainers.modeling.experts import Factors, choose_factored_experts

UP_EXPERT_DIM = 2
"""PEFT interleaves the experts' columns of `up`. Where they are divided, they are a dimension."""


def by_expert(down: torch.Tensor, up: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of PEFT's two matrices by expert and rank. A linear layer's are those of one expert."""
    return down.unflatten(0, (-1, rank)), up.unflatten(1, (rank, -1)).permute(2, 1, 0)


def use_factored_forward(model: PreTrainedModel, adapter: str) -> ExitStack:
    """Closing the result gives the model its own implementation of experts back."""
    # `has_gate` marks the experts that go through ExpertsInterface; others keep PEFT's way.
    wrappers = [
        module
        for module in model.modules()
        if isinstance(module, ParamWrapper) and hasattr(module.get_base_layer(), "has_gate")
    ]
    undo = ExitStack()
    if wrappers and choose_factored_experts(model, undo):
        for wrapper in wrappers:
            wrapper.forward = partial(_hand_down, wrapper, adapter)
    return undo


def divide_factors(model: PreTrainedModel, adapter: str, device: torch.device) -> None:
    """Leaves each rank the factors of the experts that it owns."""
    for wrapper in model.modules():
        if isinstance(wrapper, ParamWrapper) and (mesh := mesh_of_experts(wrapper.get_param())):
            down, up = wrapper.lora_A[adapter], wrapper.lora_B[adapter]
            columns = up.weight.unflatten(1, (wrapper.r[adapter], -1))
            for layer, whole, dim in ((down, down.weight, 0), (up, columns, UP_EXPERT_DIM)):
                shard = own_shard(whole.detach(), mesh, dim).to(device, torch.float32, copy=True)
                layer.weight = nn.Parameter(from_shards(shard.contiguous(), whole.shape, mesh, dim))


def _hand_down(wrapper: ParamWrapper, adapter: str, *inputs: Any, **options: Any) -> torch.Tensor:
    """PEFT nests one wrapper for each weight. Each passes its factors on under the weight's name."""
    down, up = (local(layer[adapter].weight) for layer in (wrapper.lora_A, wrapper.lora_B))
    down, up = (factor[:, None] for factor in by_expert(down, up.flatten(1), wrapper.r[adapter]))
    dropout = getattr(wrapper.lora_dropout[adapter], "p", 0.0)
    options[wrapper.parameter_name] = Factors(down, up, wrapper.scaling[adapter], dropout)
    return wrapper.base_layer(*inputs, **options)
