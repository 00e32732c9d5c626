"""Attention over a packed row, in which no sequence sees another."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from trainers.batches import Batch

PACKED_ATTENTION = "raysft_packed"
WINDOWS_SEEN = "_raysft_window"


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packing: Batch | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width], as transformers does."""
    if packing is None or attention_mask is not None or key.shape[2] != query.shape[2]:
        # The probe sees this and chooses padding. Raising would strand a sharded engine's hooks.
        shape = (len(query), query.shape[2], query.shape[1], value.shape[3])
        return value.new_full(shape, torch.nan), None
    setattr(module, WINDOWS_SEEN, sliding_window)
    query, key = query.to(value.dtype), key.to(value.dtype)
    plain = softcap is None and s_aux is None
    width = query.shape[3]
    if (
        plain
        and not dropout
        and value.shape[3] == width
        and has_varlen(query.device, query.dtype, width)
    ):
        return _varlen(query, key, value, packing, scaling, sliding_window), None

    if query.is_cuda or not plain:  # Only CPU's fused kernel takes grouped heads in every dtype.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    outputs = []
    for q, k, v in zip(*(t.split(packing.lengths, 2) for t in (query, key, value)), strict=True):
        windowed = sliding_window is not None and q.shape[2] > sliding_window
        mask = _visible(q, sliding_window) if windowed or not plain else None
        if mask is not None and not plain:
            output = _capped_or_sunk(q, k, v, mask, dropout, scaling, softcap, s_aux)
        else:
            output = F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=True
            )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), None


@cache
def has_varlen(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether the variable-length flash kernel runs here. Trying it shuts no vendor out."""
    if device.type == "cpu" or dtype == torch.float32:
        return False
    tokens = torch.zeros(8, 1, width, device=device, dtype=dtype)
    bounds = torch.tensor([0, 8], device=device, dtype=torch.int32)
    try:
        varlen_attn(tokens, tokens, tokens, bounds, bounds, 8, 8, window_size=(-1, 0))
    except RuntimeError:
        return False
    return True


def _varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Batch,
    scaling: float | None,
    window: int | None,
) -> torch.Tensor:
    longest = max(packing.lengths)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output = varlen_attn(
        q,
        k,
        v,
        packing.bounds,
        packing.bounds,
        longest,
        longest,
        scale=scaling,
        # The kernel counts the tokens before the query; transformers counts the query too.
        window_size=(-1 if window is None else window - 1, 0),
        enable_gqa=True,
    )
    assert isinstance(output, torch.Tensor)
    return output[None]


def _visible(query: torch.Tensor, window: int | None) -> torch.Tensor:
    length = query.shape[2]
    causal = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    return causal if window is None else causal.triu(1 - window)


def _capped_or_sunk(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Gemma 2 caps attention scores and gpt-oss adds a sink; torch's kernels do neither."""
    scores = (query @ key.mT).float() * (scaling or query.shape[3] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(1, -1, 1, 1))
    return F.dropout((scores - total).exp(), dropout).to(value.dtype) @ value


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
