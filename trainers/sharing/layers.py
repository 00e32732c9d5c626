"""Adds each member's LoRA update to its own copy of the batch. The base's product is one for all."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from trainers.distributed.expert_parallel import mesh_of_experts
from trainers.distributed.shards import own_shard
from trainers.events import WorkerError
from trainers.kernels.fused_layers import forward_replaced
from trainers.kernels.matmul import linear
from trainers.modeling.experts import Factors, choose_factored_experts
from trainers.sharing.stack import Target


class StackedLayers:
    """Its layers stay in the model until `cleanup`."""

    def __init__(
        self, model: PreTrainedModel, targets: Sequence[Target], dropout: float, cleanup: ExitStack
    ) -> None:
        self._dropout = dropout
        self.factors: Sequence[torch.Tensor] = ()
        """For the next pass, as `Stack.factors` gives them."""
        self.scales = torch.empty(0)
        experts = [target.module for target in targets if target.weight]
        standard = all(hasattr(module, "has_gate") for module in experts)
        if experts and not (standard and choose_factored_experts(model, cleanup)):
            raise WorkerError("This model's experts have code of their own.")
        for place, target in enumerate(targets):
            adapted = self._experts if target.weight else self._linear
            forward = partial(adapted, target, 2 * place, target.module.forward)
            cleanup.enter_context(forward_replaced(target.module, forward))

    def _experts(
        self, target: Target, place: int, forward: Callable[..., Any], *inputs: Any, **options: Any
    ) -> Any:
        down, up = (factor.transpose(0, 1) for factor in self.factors[place : place + 2])
        if mesh := mesh_of_experts(target.module.get_parameter(str(target.weight))):
            down, up = own_shard(down, mesh), own_shard(up, mesh)
        factors = {str(target.weight): Factors(down, up, self.scales, self._dropout)}
        return forward(*inputs, **options, **factors)

    def _linear(
        self, target: Target, place: int, forward: Callable[..., Any], inputs: torch.Tensor
    ) -> torch.Tensor:
        layer, scales = target.module, self.scales.view(-1, 1, 1)
        down, up = (factor.squeeze(1) for factor in self.factors[place : place + 2])
        rows = inputs.reshape(len(down), -1, inputs.shape[-1])
        if type(layer) is nn.Linear and not (self._dropout and layer.training):
            rows = rows.to(torch.promote_types(rows.dtype, layer.weight.dtype))
            outputs = _Fused.apply(rows, layer.weight, layer.bias, down, up, scales)
        else:
            if self._dropout and layer.training:  # One mask for all: the one that each has alone.
                rows = rows * F.dropout(torch.ones_like(rows[0]), self._dropout)
            thin = (rows @ down.to(rows.dtype).mT * scales).to(rows.dtype)
            frozen = forward(inputs).reshape(*rows.shape[:2], -1)
            outputs = torch.baddbmm(frozen, thin, up.to(rows.dtype))
        return outputs.view(*inputs.shape[:-1], -1).to(inputs.dtype)


class _Fused(torch.autograd.Function):
    """As `lora_linear`'s, with a batch of thin products."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scales: torch.Tensor,
    ) -> torch.Tensor:
        dtype = inputs.dtype
        down, up = down.to(dtype), up.to(dtype)
        thin = torch.bmm(inputs, down.mT).mul_(scales)
        ctx.save_for_backward(inputs, thin, weight, down, up, scales)
        outputs = linear(inputs, weight.to(dtype), bias if bias is None else bias.to(dtype))
        return outputs.baddbmm_(thin, up)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, thin, weight, down, up, scales = ctx.saved_tensors
        inputs_grad, thin_grad = None, torch.bmm(upstream, up.mT).mul_(scales)
        if ctx.needs_input_grad[0]:
            inputs_grad = linear(upstream, weight.to(inputs.dtype).T).baddbmm_(thin_grad, down)
        return inputs_grad, None, None, thin_grad.mT @ inputs, thin.mT @ upstream, None
