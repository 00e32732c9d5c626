"""Attention over a prefix tree on CPU, from the two halves of torch's flash kernel, which are private."""

from typing import Any, NamedTuple

import torch


class Span(NamedTuple):
    """A run of tokens, in slots of the packed row."""

    own: slice
    readers: slice
    """Its own slots, and those of all that continue it."""
    has_ancestors: bool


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
        spans: list[Span],
        scale: float | None,
    ) -> torch.Tensor:
        _, heads, tokens, width = query.shape
        output = query.new_empty(1, tokens, heads, width).transpose(1, 2)
        total = query.new_empty(1, tokens, heads).transpose(1, 2)
        ctx.spans, ctx.scale = spans, scale
        for own, readers, has_ancestors in spans:
            part, weight = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, readers], key[:, :, own], value[:, :, own], is_causal=True, scale=scale
            )
            if has_ancestors:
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
        for own, readers, _ in ctx.spans:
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
