"""The linear attention of Qwen3.5 and Qwen3.6 over a packed row.

transformers' own forward would carry its convolution and its state from one sequence into the next.
"""

import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from trainers.batching.batches import Batch, put_on
from trainers.job import DELTA_RULE_CHUNK
from trainers.kernels.linear_attention import runs_kernel
from trainers.modeling.patching import forward_replaced

ARCHITECTURES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def delta_nets(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in ARCHITECTURES]


def pack_delta_nets(model: nn.Module, undo: ExitStack) -> None:
    for module in delta_nets(model):
        undo.enter_context(forward_replaced(module, partial(_forward, module)))


def _forward(layer: Any, hidden_states: torch.Tensor, *, packing: Batch, **_: Any) -> torch.Tensor:
    assert packing.key_slots is None, "No state is handed on from a shared prefix."
    stretches, copies = packing.stretches, len(hidden_states)
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    mixed, filters = layer.in_proj_qkv(hidden_states), layer.conv1d.weight.squeeze(1)
    if stretches.axis.size > 1:
        mixed = torch.cat([stretches.by_heads(part) for part in mixed.split(widths, 2)], 2)
        filters = torch.cat([stretches.own_heads(part) for part in filters.split(widths)])
    rate = F.softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
    decay = stretches.by_heads(-layer.A_log.float().exp() * rate)
    strength = stretches.by_heads(layer.in_proj_b(hidden_states).sigmoid())

    inputs = [tensor.flatten(0, 1) for tensor in (mixed, decay, strength)]
    outputs = _apart(layer, filters, inputs, tuple(map(len, packing.runs)) * copies)
    outputs = stretches.by_tokens(outputs.unflatten(0, (copies, -1)))
    gate = layer.in_proj_z(hidden_states)
    gated = layer.norm(*(tensor.reshape(-1, layer.head_v_dim) for tensor in (outputs, gate)))
    return layer.out_proj(gated.view_as(gate))


def _apart(
    layer: Any, filters: torch.Tensor, inputs: list[torch.Tensor], lengths: tuple[int, ...]
) -> torch.Tensor:
    """Mixes each sequence by itself. The tensors are by token."""
    source, device = sys.modules[type(layer).__module__], filters.device
    functions = source.causal_conv1d_fn, source.torch_chunk_gated_delta_rule
    mix = partial(_mix, layer, *functions, filters)
    if len(lengths) == 1:
        return mix(*(tensor[None] for tensor in inputs)).squeeze(0)
    if all(runs_kernel(function, filters) for function in functions):
        return mix(*(tensor[None] for tensor in inputs), *_boundaries(lengths, device)).squeeze(0)
    # The torch code knows no boundaries. It pads to whole chunks, so those with as many make a batch.
    batches, outputs = defaultdict(list), dict[int, torch.Tensor]()
    for number, length in enumerate(lengths):
        batches[-(-length // DELTA_RULE_CHUNK)].append(number)
    pieces = [tensor.split(lengths) for tensor in inputs]
    for numbers in batches.values():
        rows = mix(*(pad_sequence([own[n] for n in numbers], batch_first=True) for own in pieces))
        outputs |= {n: row[: lengths[n]] for n, row in zip(numbers, rows, strict=True)}
    return torch.cat([outputs[number] for number in range(len(lengths))])


def _mix(
    layer: Any,
    convolve: Any,
    delta_rule: Any,
    filters: torch.Tensor,
    mixed: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    owners: torch.Tensor | None = None,
    bounds: torch.Tensor | None = None,
) -> torch.Tensor:
    mixed = convolve(mixed.mT, filters, None, activation=layer.activation, seq_idx=owners).mT
    heads, repeats = decay.shape[2], layer.num_v_heads // layer.num_k_heads
    key_width = heads // repeats * layer.head_k_dim
    *keyed, value = mixed.split([key_width, key_width, heads * layer.head_v_dim], 2)
    query, key = (
        t.unflatten(2, (heads // repeats, -1)).repeat_interleave(repeats, 2) for t in keyed
    )
    options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": bounds}
    outputs: torch.Tensor = delta_rule(
        query, key, value.unflatten(2, (heads, -1)), g=decay, beta=strength, **options
    )[0]
    return outputs


@lru_cache(maxsize=1)  # The kernels know the same tensor again, and then need not read it back.
def _boundaries(lengths: tuple[int, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Each token's sequence, and where the sequences begin and end."""
    owners = np.repeat(np.arange(len(lengths)), lengths)[None]
    return put_on(device, owners, torch.int32), put_on(device, np.cumsum([0, *lengths]))
