"""RMS norm, together with the residual sum before it."""

from typing import Any

import torch

from trainers.kernels.compiled import Compiled


def add_and_normalize(
    stream: torch.Tensor,
    added: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    offset: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of the sum, scaled by `offset + weight`; and the sum, whose gradient joins the norm's."""
    rows = (None if t is None else t.reshape(-1, t.shape[-1]) for t in (stream, added))
    normed, total = _Norm.apply(*rows, weight, epsilon, offset)
    return normed.view_as(stream), total.view_as(stream)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: torch.Tensor,
        added: torch.Tensor | None,
        weight: torch.Tensor,
        epsilon: float,
        offset: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normed, scale, total = _forward(
            stream, added, weight=weight, epsilon=epsilon, offset=offset
        )
        total = stream if total is None else total
        ctx.save_for_backward(total, scale, weight)
        ctx.offset = offset
        ctx.set_materialize_grads(False)
        return normed, total

    @staticmethod
    def backward(ctx: Any, upstream: Any, passed: Any) -> tuple[torch.Tensor | None, ...]:
        total, scale, weight = ctx.saved_tensors
        grad, terms = passed, None
        if upstream is not None:
            options = {"weight": weight, "offset": ctx.offset, "trained": ctx.needs_input_grad[2]}
            grad, terms = _backward(upstream, total, scale, passed, **options)
        weight_grad = None if terms is None else terms.sum(0, dtype=torch.float32)
        return grad, grad if ctx.needs_input_grad[1] else None, weight_grad, None, None


@Compiled
def _forward(
    stream: torch.Tensor, added: Any, *, weight: torch.Tensor, epsilon: float, offset: float
) -> tuple[torch.Tensor | None, ...]:
    total = stream if added is None else stream + added
    length = torch.linalg.vector_norm(total, dim=1, keepdim=True, dtype=torch.float32)
    scale = (length.square() / total.shape[1] + epsilon).rsqrt()
    normed = (total * scale).mul_(weight.float() + offset).to(total.dtype)
    return normed, scale, None if added is None else total


@Compiled
def _backward(
    upstream: torch.Tensor,
    total: torch.Tensor,
    scale: torch.Tensor,
    passed: Any,
    *,
    weight: torch.Tensor,
    offset: float,
    trained: bool,
) -> tuple[torch.Tensor | None, ...]:
    grad = upstream * scale
    terms = (grad * total).to(total.dtype) if trained else None
    grad *= weight.float() + offset
    grad.addcmul_(total, (grad * total).mean(1, keepdim=True) * scale.square(), value=-1)
    return (grad if passed is None else grad.add_(passed)).to(total.dtype), terms
