"""LoRA on fused experts, as two thin products beside the frozen one.

PEFT adds B@A to every expert's weights at each forward. That holds a second copy of all experts
for backward, on every rank, and in bfloat16 rounds small updates away. The tensors are the same.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import nn

# grouped_mm wants strides that are multiples of 16 bytes.
ALIGNMENT = 8


def use_factored_forward(model: nn.Module, adapter: str) -> None:
    for name, module in model.named_modules():
        outermost = isinstance(module, ParamWrapper) and not name.endswith(".base_layer")
        # `has_gate` marks the experts in transformers' common layout; others keep PEFT's way.
        if outermost and hasattr(module.get_base_layer(), "has_gate"):
            module.forward = partial(_forward, module, adapter)


def _forward(
    block: ParamWrapper,
    adapter: str,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    wrappers = {}
    experts: Any = block
    while isinstance(experts, ParamWrapper):
        wrappers[experts.parameter_name] = experts
        experts = experts.base_layer
    count, dtype = len(experts.down_proj), experts.down_proj.dtype

    owners, order = top_k_index.flatten().sort(stable=True)
    everyone = torch.arange(count, device=owners.device)
    ends = torch.searchsorted(owners, everyone, right=True, out_int32=True)

    def project(inputs: torch.Tensor, name: str) -> torch.Tensor:
        inputs, weight = inputs.to(dtype), getattr(experts, name)
        outputs = _grouped(inputs, weight if experts.is_transposed else weight.mT, ends)
        if experts.has_bias:
            outputs = outputs + getattr(experts, f"{name}_bias")[owners]
        if (lora := wrappers.get(name)) is None:
            return outputs
        down = lora.lora_A[adapter].weight.to(dtype).unflatten(0, (count, -1))
        up = lora.lora_B[adapter].weight.to(dtype).unflatten(1, (-1, count)).permute(2, 1, 0)
        spare = (0, 0, 0, -down.shape[1] % ALIGNMENT)
        down, up = F.pad(down, spare), F.pad(up, spare).contiguous()
        thin = _grouped(lora.lora_dropout[adapter](inputs), down.mT, ends)
        return outputs + _grouped(thin * lora.scaling[adapter], up, ends)

    routed = hidden_states[order // top_k_index.shape[1]]
    if experts.has_gate:
        inner = experts._apply_gate(project(routed, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(routed, "up_proj"))
    outputs = project(inner, "down_proj")[order.argsort()].unflatten(0, top_k_index.shape)
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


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
