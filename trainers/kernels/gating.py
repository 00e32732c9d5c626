"""The gated activation of an MLP: `activation(gate) * up`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from trainers.kernels.compiled import Compiled

aten = torch.ops.aten
ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "silu": (F.silu, aten.silu_backward),
    "gelu_tanh": (
        partial(F.gelu, approximate="tanh"),
        partial(aten.gelu_backward, approximate="tanh"),
    ),
}
"""Each with its backward."""


def gated(gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    rows = (tensor.reshape(-1, gate.shape[-1]) for tensor in (gate, up))
    outputs: torch.Tensor = _Gated.apply(*rows, activation)
    return outputs.view_as(gate)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return gated_forward(gate, up, activation=activation)[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gated_backward(upstream, *ctx.saved_tensors, activation=ctx.activation, again=False)


def gated_halves(both: torch.Tensor, added: torch.Tensor | None, activation: str) -> torch.Tensor:
    """Of a sum whose rows each hold a gate and then its `up`."""
    return _GatedHalves.apply(both, added, activation)


class _GatedHalves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor, added: Any, activation: str) -> torch.Tensor:
        outputs, total = _halves_forward(both, added, activation=activation)
        ctx.save_for_backward(both if total is None else total)
        ctx.activation = activation
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (grad,) = _halves_backward(upstream, *ctx.saved_tensors, activation=ctx.activation)
        return grad, grad if ctx.needs_input_grad[1] else None, None


@Compiled
def _halves_forward(both: torch.Tensor, added: Any, *, activation: str) -> tuple[Any, ...]:
    total = both if added is None else both + added
    (outputs,) = gated_forward.plain(*total.chunk(2, 1), activation=activation)
    return outputs, None if added is None else total


@Compiled
def _halves_backward(upstream: Any, total: torch.Tensor, *, activation: str) -> tuple[torch.Tensor]:
    grads = gated_backward.plain(upstream, *total.chunk(2, 1), activation=activation, again=False)
    return (torch.cat(grads[:2], 1),)


@Compiled
def gated_forward(gate: torch.Tensor, up: torch.Tensor, *, activation: str) -> tuple[torch.Tensor]:
    return (ACTIVATIONS[activation][0](gate).mul_(up),)


@Compiled
def gated_backward(
    upstream: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, *, activation: str, again: bool
) -> tuple[torch.Tensor | None, ...]:
    """The two gradients and, if `again`, the forward's result, which then need not be kept."""
    forward, backward = ACTIVATIONS[activation]
    gate_grad, activated = backward(upstream * up, gate), forward(gate)
    return gate_grad, upstream * activated, activated.mul_(up) if again else None
