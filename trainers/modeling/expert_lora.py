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
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from trainers.job import MOST_GROUPS

# grouped_mm wants strides that are multiples of 16 bytes.
ALIGNMENT = 8
FACTORED_EXPERTS = "raysft_factored"


class Factors(NamedTuple):
    """Of one weight, for each copy of the batch."""

    down: torch.Tensor
    """By expert, copy, rank and input."""
    up: torch.Tensor
    """By expert, copy, rank and output."""
    scale: torch.Tensor | float
    """For each copy, or for all."""
    dropout: float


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


def choose_factored_experts(model: PreTrainedModel, undo: ExitStack) -> bool:
    """Its experts then take `Factors` under their weights' names. Its own code may ignore the choice."""
    undo.callback(model.set_experts_implementation, model.get_experts_implementation())
    model.set_experts_implementation(FACTORED_EXPERTS)
    return FACTORED_EXPERTS in model.get_experts_implementation().values()


def _hand_down(wrapper: ParamWrapper, adapter: str, *inputs: Any, **options: Any) -> torch.Tensor:
    """PEFT nests one wrapper for each weight. Each passes its factors on under the weight's name."""
    weights = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    down, up = (factor[:, None] for factor in by_expert(*weights, wrapper.r[adapter]))
    dropout = getattr(wrapper.lora_dropout[adapter], "p", 0.0)
    options[wrapper.parameter_name] = Factors(down, up, wrapper.scaling[adapter], dropout)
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
    tokens = order // top_k_index.shape[1]
    # The sort is stable, so each expert's rows stand in the order of their copies.
    copies = max((lora.down.shape[1] for lora in factors.values()), default=1)
    copy_of = tokens // (len(hidden_states) // copies)
    groups = torch.arange(count * copies, device=owners.device)
    fine_ends = torch.searchsorted(owners * copies + copy_of, groups, right=True, out_int32=True)
    ends = fine_ends[copies - 1 :: copies].contiguous()

    def project(inputs: torch.Tensor, name: str) -> torch.Tensor:
        inputs, weight = inputs.to(dtype), getattr(experts, name)
        outputs = _grouped(inputs, weight if experts.is_transposed else weight.mT, ends)
        if experts.has_bias:
            outputs = outputs + getattr(experts, f"{name}_bias")[owners]
        if (lora := factors.get(name)) is None:
            return outputs
        spare = (0, 0, 0, -lora.down.shape[2] % ALIGNMENT)
        down, up = (F.pad(f.to(dtype), spare).flatten(0, 1).contiguous() for f in lora[:2])
        thin = _grouped(F.dropout(inputs, lora.dropout, experts.training), down.mT, fine_ends)
        scale = lora.scale[copy_of, None] if isinstance(lora.scale, torch.Tensor) else lora.scale
        return outputs + _grouped((thin * scale).to(dtype), up, fine_ends)

    routed = hidden_states[tokens]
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
    if (
        aligned
        and (inputs.is_cpu or len(weights) <= MOST_GROUPS)
        and _has_grouped_mm(inputs.device, inputs.dtype)
    ):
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
