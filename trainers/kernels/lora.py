"""Frozen linear layers that read one input, with their LoRA updates, as one operation.

The thin product writes each output, and the frozen product adds to it, so no pass over memory only
adds. Each copy of the batch, along its first dimension, may have factors of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trainers.kernels.gating import gated_backward, gated_forward


class Projection(NamedTuple):
    weight: Callable[[], torch.Tensor]
    """Called at each use. Quantized weights are unpacked then, and sharded ones are there only then."""
    bias: torch.Tensor | None
    down: torch.Tensor
    """By copy, if there are several; then by rank and input."""
    up: torch.Tensor
    """Likewise by copy, output and rank."""


class _Layout(NamedTuple):
    """Of one tensor that holds all the factors, and so is cast in one go."""

    rank: int
    inputs: int
    outputs: list[int]

    def split(
        self, factors: torch.Tensor, *, by_rank: bool = False
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """All the `down` as one matrix, and each `up`, which is transposed if `by_rank`."""
        sizes = [len(self.outputs) * self.inputs, *self.outputs]
        down, *ups = factors.split([self.rank * size for size in sizes], 1)
        shape = (self.rank, -1) if by_rank else (-1, self.rank)
        return down.unflatten(1, (-1, self.inputs)), [up.unflatten(1, shape) for up in ups]


def project(
    inputs: torch.Tensor,
    projections: Sequence[Projection],
    scale: float,
    gate: torch.Tensor | None = None,
    activation: str | None = None,
) -> tuple[torch.Tensor, ...]:
    """Of [tokens, width]. With a gate, they read `activation(gate) * inputs`, which is not kept."""
    rank, width = projections[0].down.shape[-2:]
    parts = [each.down for each in projections] + [each.up for each in projections]
    layout = _Layout(rank, width, [each.up.shape[-2] for each in projections])
    read = inputs if gate is None else gated_forward(gate, inputs, activation=activation)[0]
    weights, biases = zip(*(each[:2] for each in projections), strict=True)
    setting = _Setting(layout, weights, scale, activation)
    outputs: tuple[torch.Tensor, ...] = _Update.apply(
        inputs, gate, read.detach(), biases, setting, *parts
    )
    # Outside the function, which has now saved all that it needs: a layer's recompute stops there,
    # before its last wide product.
    with torch.no_grad():
        for output, weight in zip(outputs, weights, strict=True):
            output.detach().addmm_(read, weight().to(read.dtype).T)
    return outputs


class _Setting(NamedTuple):
    layout: _Layout
    weights: Sequence[Callable[[], torch.Tensor]]
    scale: float
    activation: str | None


class _Update(torch.autograd.Function):
    """Its forward gives the updates and biases alone. Its backward is that of the whole layers."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        gate: torch.Tensor | None,
        read: torch.Tensor,
        biases: Sequence[torch.Tensor | None],
        setting: _Setting,
        *parts: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        copies, layout = parts[0].shape[:-2].numel(), setting.layout
        factors = torch.cat([part.reshape(copies, -1) for part in parts], 1).to(inputs.dtype)
        ctx.copy_shape, ctx.factor_dtype = parts[0].shape[:-2], parts[0].dtype
        down, ups = layout.split(factors)
        thin = torch.bmm(_by_copy(read, copies), down.mT)
        ctx.save_for_backward(inputs, gate, factors, thin)
        ctx.setting, outputs = setting, []
        for own, up, bias in zip(thin.split(layout.rank, 2), ups, biases, strict=True):
            outputs.append(output := read.new_empty(len(read), up.shape[1]))
            if bias is not None:
                output.copy_(bias)
            _by_copy(output, copies).baddbmm_(
                own, up.mT, beta=int(bias is not None), alpha=setting.scale
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, gate, factors, thin = ctx.saved_tensors
        (layout, weights, scale, activation), copies = ctx.setting, len(factors)
        factors_grad, thin_grad = torch.empty_like(factors), torch.empty_like(thin)
        down, ups = layout.split(factors)
        # A product that writes long rows is several times faster than one that writes `rank` columns.
        down_grad, up_grads = layout.split(factors_grad, by_rank=True)
        owns, own_grads = thin.split(layout.rank, 2), thin_grad.split(layout.rank, 2)
        for grad, up, up_grad, own, own_grad in zip(
            upstream, ups, up_grads, owns, own_grads, strict=True
        ):
            grad = _by_copy(grad, copies)
            own_grad.baddbmm_(grad, up, beta=0, alpha=scale)
            up_grad.baddbmm_(own.mT, grad, beta=0, alpha=scale)
        read, inputs_grad, gate_grad = inputs, None, None
        if gate is not None or ctx.needs_input_grad[0]:
            inputs_grad = torch.bmm(thin_grad, down).flatten(0, 1)
            for grad, weight in zip(upstream, weights, strict=True):
                inputs_grad.addmm_(grad, weight().to(grad.dtype))
        if gate is not None:
            gate_grad, inputs_grad, read = gated_backward(
                inputs_grad, gate, inputs, activation=activation, again=True
            )
        down_grad.baddbmm_(thin_grad.mT, _by_copy(read, copies), beta=0)
        down_grad, up_grads = layout.split(factors_grad.to(ctx.factor_dtype), by_rank=True)
        parts = (*down_grad.split(layout.rank, 1), *(up.mT for up in up_grads))
        grads = (part.reshape(*ctx.copy_shape, *part.shape[1:]) for part in parts)
        return inputs_grad, gate_grad, None, None, None, *grads


def _by_copy(rows: torch.Tensor, copies: int) -> torch.Tensor:
    return rows.unflatten(0, (copies, len(rows) // copies))
