"""A LoRA layer as one operation, whose thin products are added in place to the frozen one's.

PEFT makes three more tensors of the output's size in each direction. The tensors are the same.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

from trainers.kernels.matmul import linear


def use_fused_forward(model: nn.Module, adapter: str) -> None:
    """Quantized layers, and those with dropout, keep PEFT's way."""
    for module in model.modules():
        layer: Any = module
        plain = type(module) is LoraLinear and type(layer.base_layer) is nn.Linear
        if plain and isinstance(layer.lora_dropout[adapter], nn.Identity):
            layer.forward = partial(_forward, layer, adapter)


def _forward(layer: LoraLinear, adapter: str, inputs: torch.Tensor) -> torch.Tensor:
    base = layer.base_layer
    dtype = torch.promote_types(inputs.dtype, base.weight.dtype)
    down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    outputs = _Fused.apply(
        inputs.flatten(0, -2).to(dtype), base.weight, base.bias, down, up, layer.scaling[adapter]
    )
    return outputs.unflatten(0, inputs.shape[:-1]).to(inputs.dtype)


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
        down, up = down.to(dtype), up.to(dtype)
        thin = linear(inputs, down).mul_(scale)
        # A sharded engine empties its parameters now and fills them again, so no view of one is kept.
        ctx.save_for_backward(inputs, thin, weight, down, up)
        ctx.scale = scale
        outputs = linear(inputs, weight.to(dtype), bias if bias is None else bias.to(dtype))
        # On CPU this takes half the time if `up` is laid out as `down` is.
        return outputs.addmm_(thin, up.T.contiguous() if up.is_cpu else up.T)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, thin, weight, down, up = ctx.saved_tensors
        inputs_grad, thin_grad = None, linear(upstream, up.T).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            inputs_grad = linear(upstream, weight.to(inputs.dtype).T).addmm_(thin_grad, down)
        down_grad, up_grad = linear(thin_grad.T, inputs.T), linear(thin.T, upstream.T).T
        return inputs_grad, None, None, down_grad, up_grad, None
