"""Takes tokens' states to their experts' rows and back, by gathering in both directions.

Autograd's own backward of an index sorts it, and adds the rows up one by one.
"""

from typing import Any

import torch

from trainers.kernels.compiled import Compiled


class Permutation:
    def __init__(self, top_k_index: torch.Tensor) -> None:
        self.experts, self._order = top_k_index.flatten().sort(stable=True)
        self.tokens = self._order // top_k_index.shape[1]
        """With `experts`, of each row."""
        every = torch.arange(len(self._order), device=self._order.device)
        self._rows = torch.empty_like(every).scatter_(0, self._order, every).view_as(top_k_index)

    def spread(self, states: torch.Tensor) -> torch.Tensor:
        return _Spread.apply(states, self.tokens, self._rows)

    def combine(
        self, outputs: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Each token's weighted sum of its rows."""
        return _Combine.apply(outputs, weights, self._order, self._rows, dtype)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Any, tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows)
        return states.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_sum(*ctx.saved_tensors, None, source=upstream, dtype=upstream.dtype), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Any, weights: Any, order: Any, rows: Any, dtype: Any) -> Any:
        ctx.save_for_backward(outputs, weights, order, rows)
        return _sum(rows, weights, source=outputs, dtype=dtype)[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        outputs, weights, order, rows = ctx.saved_tensors
        by_row = outputs, weights.flatten()[order, None], order // rows.shape[1]
        outputs_grad, weights_grad = _sum_backward(*by_row, upstream=upstream)
        return outputs_grad, weights_grad[rows], None, None, None


@Compiled
def _sum(
    rows: torch.Tensor, weights: Any, *, source: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor]:
    terms = source[rows] if weights is None else source[rows] * weights[..., None]
    return (terms.sum(1).to(dtype),)


@Compiled
def _sum_backward(
    outputs: torch.Tensor, weights: torch.Tensor, tokens: torch.Tensor, *, upstream: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    own = upstream[tokens].to(torch.promote_types(upstream.dtype, weights.dtype))
    return (own * weights).to(outputs.dtype), (own * outputs).sum(1).to(weights.dtype)
