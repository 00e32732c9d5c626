"""A LoRA layer as one operation, whose thin products are added in place to the frozen one's.

PEFT makes three more tensors of the output's size in each direction. The tensors are the same.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn


def use_fused_forward(model: nn.Module, adapter: str) -> None:
    """Quantized layers, and those with dropout, keep PEFT's way."""
    for module in model.modules():
        layer: Any = module
        plain = type(module) is LoraLinear and type(layer.base_layer) is nn.Linear
        if plain and isinstance(layer.lora_dropout[adapter], nn.Identity):
            layer.forward = partial(_forward, layer, adapter)


def _forward(layer: LoraLinear, adapter: str, inputs: torch.Tensor) -> torch.Tensor:
    base, device = layer.base_layer, inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    outputs = _Fused.apply(
        inputs.flatten(0, -2).to(dtype), base.weight, base.bias, down, up, layer.scaling[adapter]
    )
    return outputs.unflatten(0, inputs.shape[:-1])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        dtype = inputs.dtype
        thin = (inputs @ down.to(dtype).T).mul_(scale)
        # The parameters themselves, which a sharded engine empties now and fills again for backward.
        ctx.save_for_backward(inputs, thin, weight, down, up)
        ctx.scale = scale
        outputs = nn.functional.linear(
            inputs, weight.to(dtype), bias if bias is None else bias.to(dtype)
        )
        return outputs.addmm_(thin, up.to(dtype).T)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, thin, weight, down, up = ctx.saved_tensors
        dtype, inputs_grad = inputs.dtype, None
        if up.is_cpu:  # Laid out as `down` is, the product takes half the time.
            up = up.T.contiguous().T
        thin_grad = (upstream @ up.to(dtype)).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            inputs_grad = (upstream @ weight.to(dtype)).addmm_(thin_grad, down.to(dtype))
        return inputs_grad, None, None, thin_grad.T @ inputs, (thin.T @ upstream).T, None
