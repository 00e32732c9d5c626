"""The rotary embedding of queries and keys, which pairs each channel with the one half a head on."""

from typing import Any

import torch

from trainers.kernels.compiled import Compiled


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Of [rows, heads, tokens, width]. Channels beyond those of `cos` and `sin` stay as they are."""
    rows, _, tokens, _ = query.shape
    by_token = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key))
    angles = (tensor.expand(rows, -1, -1).flatten(0, 1)[:, None] for tensor in (cos, sin))
    rotated = _Rotation.apply(*by_token, *angles)
    return tuple(tensor.unflatten(0, (rows, tokens)).transpose(1, 2) for tensor in rotated)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, cos: Any, sin: Any) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotate(query, key, cos, sin, transposed=False)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_rotate(*upstream, *ctx.saved_tensors, transposed=True), None, None


@Compiled
def _rotate(
    query: torch.Tensor,
    key: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    transposed: bool,
) -> tuple[torch.Tensor, ...]:
    width, half = cos.shape[2], cos.shape[2] // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], 2)
    sin = sin.roll(half, 2) if transposed else sin

    def turned(states: torch.Tensor) -> torch.Tensor:
        swapped = torch.cat([states[..., half:width], states[..., :half]], 2)
        swapped = swapped.mul_(sin).addcmul_(states[..., :width], cos)
        return swapped if width == states.shape[2] else torch.cat([swapped, states[..., width:]], 2)

    return turned(query), turned(key)
