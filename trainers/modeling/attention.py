"""Attention over a packed row, in which a run of tokens sees only itself and its ancestors."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from trainers.batching.batches import Batch
from trainers.kernels.tree_attention import Span, TreeAttention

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
    """Takes [copies, heads, tokens, width] and gives [copies, tokens, heads, width]."""
    if packing is None or attention_mask is not None or key.shape[2] != query.shape[2]:
        # The probe sees this and chooses padding. Raising would strand a sharded engine's hooks.
        shape = (len(query), query.shape[2], query.shape[1], value.shape[3])
        return value.new_full(shape, torch.nan), None
    setattr(module, WINDOWS_SEEN, sliding_window)
    copies, stretches = len(query), packing.stretches
    if (ranks := stretches.axis.size) > 1:
        repeats = ranks // math.gcd(ranks, key.shape[1])  # Each rank needs whole key heads.
        key, value = (t.repeat_interleave(repeats, 1) if repeats > 1 else t for t in (key, value))
        query, key, value = (
            stretches.by_heads(t.transpose(1, 2)).transpose(1, 2) for t in (query, key, value)
        )
    # The copies of a batch are packed alike, so they pass as more heads of one row.
    query, key, value = (tensor.flatten(0, 1)[None] for tensor in (query, key, value))
    sinks = s_aux if s_aux is None else stretches.own_heads(s_aux).repeat(copies)
    output = _attend(query, key, value, packing, dropout, scaling, sliding_window, softcap, sinks)
    return stretches.by_tokens(output.squeeze(0).unflatten(1, (copies, -1)).transpose(0, 1)), None


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Batch,
    dropout: float,
    scaling: float | None,
    sliding_window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    query, key = query.to(value.dtype), key.to(value.dtype)
    plain = softcap is None and sinks is None
    width = query.shape[3]
    fused = plain and not dropout and value.shape[3] == width
    if sliding_window is not None and sliding_window >= max(packing.lengths):
        sliding_window = None
    if fused and query.is_cpu and query.dtype == torch.float32 and sliding_window is None:
        return TreeAttention.apply(query, key, value, _spans(packing), scaling).transpose(1, 2)
    if packing.key_slots is not None:
        # Through float32, in which the copies' gradients are then summed.
        key, value = (
            t.float().index_select(2, packing.key_slots).to(t.dtype) for t in (key, value)
        )
    if fused and has_varlen(query.device, query.dtype, width):
        return _varlen(query, key, value, packing, scaling, sliding_window)

    if query.is_cuda or not plain:  # Only CPU's fused kernel takes grouped heads in every dtype.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    queries, seen = query.split(list(map(len, packing.runs)), 2), [run.end for run in packing.runs]
    outputs = []
    for q, k, v in zip(queries, key.split(seen, 2), value.split(seen, 2), strict=True):
        if plain:
            windowed = sliding_window is not None and k.shape[2] > sliding_window
            mask = (
                _visible(q, k, sliding_window)
                if windowed
                else causal_lower_right(q.shape[2], k.shape[2])
            )
            output = F.scaled_dot_product_attention(
                q, k, v, mask, dropout, scale=scaling, enable_gqa=True
            )
        else:
            mask = _visible(q, k, sliding_window)
            output = _capped_or_sunk(q, k, v, mask, dropout, scaling, softcap, sinks)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


def _spans(packing: Batch) -> list[Span]:
    edges, ends = packing.edges, packing.edges[1:]
    for index, run in enumerate(packing.runs):
        for ancestor in run.ancestors:
            ends[ancestor] = edges[index + 1]
    return [
        Span(slice(edges[i], edges[i + 1]), slice(edges[i], ends[i]), bool(run.ancestors))
        for i, run in enumerate(packing.runs)
    ]


@cache
def has_varlen(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether the variable-length flash kernel runs here. Trying it shuts no vendor out."""
    if device.type == "cpu" or dtype == torch.float32:
        return False
    keys = torch.zeros(8, 1, width, device=device, dtype=dtype)
    values = keys + torch.arange(8, device=device, dtype=dtype)[:, None, None]
    bounds = [torch.tensor([0, length], device=device, dtype=torch.int32) for length in (2, 8)]
    try:
        means = varlen_attn(keys[:2], keys, values, bounds[0], bounds[1], 2, 8, window_size=(-1, 0))
    except RuntimeError:
        return False
    # Fewer queries than keys must be taken for the last ones: they see 7 values, and 8.
    assert isinstance(means, torch.Tensor)
    return bool((means[:, 0, 0].float().cpu() - torch.tensor([3, 3.5])).abs().max() < 0.1)


def _varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Batch,
    scaling: float | None,
    window: int | None,
) -> torch.Tensor:
    # The backward of an index would fill a new tensor.
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    output = varlen_attn(
        q,
        k,
        v,
        packing.run_bounds,
        packing.key_bounds,
        max(map(len, packing.runs)),
        max(packing.lengths),
        scale=scaling,
        # The kernel counts the tokens before the query; transformers counts the query too.
        window_size=(-1 if window is None else window - 1, 0),
        enable_gqa=True,
    )
    assert isinstance(output, torch.Tensor)
    return output[None]


def _visible(query: torch.Tensor, key: torch.Tensor, window: int | None) -> torch.Tensor:
    """For one run, whose queries are the last of its keys."""
    shape, before = (query.shape[2], key.shape[2]), key.shape[2] - query.shape[2]
    causal = torch.ones(shape, dtype=torch.bool, device=query.device).tril(before)
    return causal if window is None else causal.triu(before + 1 - window)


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
