"""DoRA (arXiv 2402.09353): LoRA turns each row of a weight, and a trained magnitude sets its length.

The tensors and the result are PEFT's. Its own forward builds each updated weight, and cannot read a
base that is sharded or packed as ours are.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainers.modeling.lora_linear import LoraForward, dense_weight, factors_of

MAGNITUDE = "lora_magnitude_vector"


def add_magnitudes(
    layers: Sequence[Any], adapter: str, whole: Callable[[nn.Parameter], torch.Tensor] | None
) -> None:
    """They begin as the base's lengths; or without `whole`, as zeros to be filled in."""
    for layer in layers:
        base, lengths = layer.base_layer, torch.zeros(len(layer.lora_B[adapter].weight))
        if whole:
            lengths = dense_weight(base, whole(base.weight)).float().norm(dim=1)
        holder = nn.Module()
        holder.weight = nn.Parameter(lengths)
        getattr(layer, MAGNITUDE)[adapter] = holder
        factors = partial(factors_of, layer, adapter)
        plain = LoraForward(layer, base, factors, layer.scaling[adapter], dropout=0.0)
        layer.forward = partial(_forward, layer, adapter, plain)


def _forward(layer: Any, adapter: str, plain: LoraForward, inputs: torch.Tensor) -> torch.Tensor:
    base, dropout = layer.base_layer, getattr(layer.lora_dropout[adapter], "p", 0.0)
    weight, magnitude = dense_weight(base, base.weight), getattr(layer, MAGNITUDE)[adapter].weight
    lengths = _lengths(weight, *factors_of(layer, adapter), layer.scaling[adapter])
    # As the change from 1, which half precision would round away.
    stretch = (magnitude.float() / lengths - 1).to(inputs.dtype)
    kept = F.dropout(inputs, dropout, layer.training) if dropout else inputs
    outputs = plain(kept)
    unbiased = outputs if base.bias is None else outputs - base.bias
    if kept is not inputs:  # The base itself drops nothing.
        outputs = unbiased + base(inputs - kept)
    return torch.addcmul(outputs, unbiased, stretch)


@torch.no_grad()
def _lengths(
    weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor, scale: float
) -> torch.Tensor:
    """Of the rows of `weight + scale * up @ down`, without making that."""
    down, up = down.float(), scale * up.float()
    crossed = (weight @ down.T.to(weight.dtype)).float()
    squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    squares += (up * (2 * crossed + up @ (down @ down.T))).sum(1)
    lengths: torch.Tensor = squares.clamp_min(torch.finfo(torch.float32).tiny).sqrt()
    return lengths
