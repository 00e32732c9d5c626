"""The products of a layer's experts with their own tokens, in one call."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from trainers.job import MOST_GROUPS
from trainers.kernels.packing import Packing

# grouped_mm wants strides that are multiples of 16 bytes.
ALIGNMENT = 8


def grouped(inputs: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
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


class PackedProduct(torch.autograd.Function):
    """As `grouped`, with frozen weights that are unpacked in each direction, and never kept."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        lines: torch.Tensor,
        ends: torch.Tensor,
        packing: Packing,
        inputs_first: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(lines, ends)
        ctx.packing, ctx.inputs_first = packing, inputs_first
        weights = packing.unpack(lines)
        return grouped(inputs, weights if inputs_first else weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        lines, ends = ctx.saved_tensors
        weights = ctx.packing.unpack(lines)
        weights = weights.mT if ctx.inputs_first else weights
        return grouped(upstream.contiguous(), weights, ends), None, None, None, None


@cache
def _has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    square = torch.zeros(16, 16, device=device, dtype=dtype)
    try:
        F.grouped_mm(square, square[None].mT, offs=torch.tensor([16], device=device).int())
    except RuntimeError:
        return False
    return True
