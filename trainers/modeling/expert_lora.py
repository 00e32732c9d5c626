"""LoRA on fused experts, as two thin products beside the frozen one.

PEFT adds B@A to every expert's weights at each forward. That holds a second copy of all experts
for backward, on every rank, and in bfloat16 rounds small updates away. The tensors are the same.
"""

from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

# grouped_mm wants strides that are multiples of 16 bytes.
ALIGNMENT = 8
FACTORED_EXPERTS = "raysft_factored"


class Factors(NamedTuple):
    """In PEFT's layout: all experts' factors of one weight are in two matrices."""

    down: torch.Tensor
    up: torch.Tensor
    scale: float
    dropout: nn.Module


def use_factored_forward(model: PreTrainedModel, adapter: str) -> ExitStack:
    """Closing the result gives the model its own implementation of experts back."""
    # `has_gate` marks the experts that go through ExpertsInterface; others keep PEFT's way.
    wrappers = [
        module
        for module in model.modules()
        if isinstance(module, ParamWrapper) and hasattr(module.get_base_layer(), "has_gate")
    ]
    undo = ExitStack()
    if wrappers:
        undo.callback(model.set_experts_implementation, model.get_experts_implementation())
        model.set_experts_implementation(FACTORED_EXPERTS)
    # A model that brings its own code may ignore the choice, and then keeps PEFT's way too.
    if FACTORED_EXPERTS in model.get_experts_implementation().values():
        for wrapper in wrappers:
            wrapper.forward = partial(_hand_down, wrapper, adapter)
    return undo


def _hand_down(wrapper: ParamWrapper, adapter: str, *inputs: Any, **options: Any) -> torch.Tensor:
    """PEFT nests one wrapper for each weight. Each passes its factors on under the weight's name."""
    options[wrapper.parameter_name] = Factors(
        wrapper.lora_A[adapter].weight,
        wrapper.lora_B[adapter].weight,
        wrapper.scaling[adapter],
        wrapper.lora_dropout[adapter],
    )
    return wrapper.base_layer(*inputs, **options)


def _experts_forward(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    **factors: Factors,
) -> torch.Tensor:
    count, dtype = len(experts.down_proj), experts.down_proj.dtype

    owners, order = top_k_index.flatten().sort(stable=True)
    everyone = torch.arange(count, device=owners.device)
    ends = torch.searchsorted(owners, everyone, right=True, out_int32=True)

    def project(inputs: torch.Tensor, name: str) -> torch.Tensor:
        inputs, weight = inputs.to(dtype), getattr(experts, name)
        outputs = _grouped(inputs, weight if experts.is_transposed else weight.mT, ends)
        if experts.has_bias:
            outputs = outputs + getattr(experts, f"{name}_bias")[owners]
        if (lora := factors.get(name)) is None:
            return outputs
        down = lora.down.to(dtype).unflatten(0, (count, -1))
        up = lora.up.to(dtype).unflatten(1, (-1, count)).permute(2, 1, 0)
        spare = (0, 0, 0, -down.shape[1] % ALIGNMENT)
        down, up = F.pad(down, spare), F.pad(up, spare).contiguous()
        thin = _grouped(lora.dropout(inputs), down.mT, ends)
        return outputs + _grouped(thin * lora.scale, up, ends)

    routed = hidden_states[order // top_k_index.shape[1]]
    if experts.has_gate:
        inner = experts._apply_gate(project(routed, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(routed, "up_proj"))
    outputs = project(inner, "down_proj")[order.argsort()].unflatten(0, top_k_index.shape)
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(FACTORED_EXPERTS, _experts_forward)


def _grouped(inputs: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies the rows up to `ends[e]` that are not yet taken by `weights[e]`."""
    aligned = not any(size % ALIGNMENT for size in weights.shape[1:])
    if aligned and _has_grouped_mm(inputs.device, inputs.dtype):
        return F.grouped_mm(inputs, weights, offs=ends)
    groups = inputs.tensor_split(ends[:-1].tolist())
    return torch.cat([rows @ weight for rows, weight in zip(groups, weights, strict=True)])


@cache
def _has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    square = torch.zeros(16, 16, device=device, dtype=dtype)
    try:
        F.grouped_mm(square, square[None].mT, offs=torch.tensor([16], device=device).int())
    except RuntimeError:
        return False
    return True
