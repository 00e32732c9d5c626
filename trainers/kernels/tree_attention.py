"""Attention over a prefix tree on CPU, from the two halves of torch's flash kernel, which are private."""

from typing import Any

import torch

from trainers.batching.batches import Batch


class TreeAttention(torch.autograd.Function):
    """One call for each run: its keys, against its own queries and those of all that continue it.

    The parts are joined by their log-sum-exp, so nothing is masked and no key is copied.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch: Batch,
        scale: float | None,
    ) -> torch.Tensor:
        _, heads, tokens, width = query.shape
        output = query.new_empty(1, tokens, heads, width).transpose(1, 2)
        total = query.new_empty(1, tokens, heads).transpose(1, 2)
        ctx.spans, ctx.scale = _spans(batch), scale
        for (own, readers), run in zip(ctx.spans, batch.runs, strict=True):
            part, weight = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, readers], key[:, :, own], value[:, :, own], is_causal=True, scale=scale
            )
            if run.ancestors:
                joined = torch.logaddexp(total[:, :, readers], weight)
                output[:, :, readers].lerp_(part, (weight - joined).exp()[..., None])
                total[:, :, readers] = joined
            else:
                output[:, :, readers], total[:, :, readers] = part, weight
        ctx.save_for_backward(query, key, value, output, total)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, total = ctx.saved_tensors
        # The kernel gives each thread whole key heads, and a few of them would leave threads idle.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        query_grad, key_grad, value_grad = (
            torch.zeros_like(query),
            torch.empty_like(key),
            torch.empty_like(value),
        )
        for own, readers in ctx.spans:
            part, key_grad[:, :, own], value_grad[:, :, own] = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *(tensor[:, :, readers] for tensor in (upstream, query)),
                    *(tensor[:, :, own] for tensor in (key, value)),
                    *(tensor[:, :, readers] for tensor in (output, total)),
                    0.0,
                    True,
                    scale=ctx.scale,
                )
            )
            query_grad[:, :, readers] += part
        summed = (grad.unflatten(1, (-1, groups)).sum(2) for grad in (key_grad, value_grad))
        return query_grad, *summed, None, None


def _spans(batch: Batch) -> list[tuple[slice, slice]]:
    """Each run's slots, and those with its descendants'."""
    edges, ends = batch.edges, batch.edges[1:]
    for index, run in enumerate(batch.runs):
        for ancestor in run.ancestors:
            ends[ancestor] = edges[index + 1]
    return [(slice(edges[i], edges[i + 1]), slice(edges[i], end)) for i, end in enumerate(ends)]
