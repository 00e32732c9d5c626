"""Labelled tokens' log-probabilities straight from hidden states, a chunk of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedConfig

from trainers.job import logits_per_chunk
from trainers.kernels.compiled import Compiled


@dataclass(frozen=True)
class LogitShaping:
    """What a model does to its head's output: Granite and Cohere scale it, Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "LogitShaping":
        text = config.get_text_config()
        multiplier = getattr(text, "logit_scale", None) or 1.0
        divisor = getattr(text, "logits_scaling", None) or 1.0
        return cls(multiplier / divisor, getattr(text, "final_logit_softcapping", None))


def head_log_probs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    shaping: LogitShaping,
    dtype: torch.dtype,
    *,
    summed: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's log-probability, which is differentiable, and whether it was the likeliest.

    Logits are never kept. A token's gradient at its hidden state is taken during forward, and only
    scaled in backward. A trained head's gradient mixes all tokens, so it can be taken that early only
    if they weigh the same: `summed` says to expect that. If they do not, backward computes the logits
    again, so a wrong expectation costs time and never changes the gradient.
    """
    return _LogProbs.apply(
        hidden, weight, bias, targets, shaping, dtype, summed, torch.is_grad_enabled()
    )


class _LogProbs(torch.autograd.Function):
    """It keeps gradients of the negative log-probabilities, which take one pass less to make."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        shaping: LogitShaping,
        dtype: torch.dtype,
        summed: bool,
        differentiate: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        head = _Head(hidden, weight, bias, targets, shaping, dtype)
        wanted = [differentiate and needed for needed in ctx.needs_input_grad[:3]]
        if any(wanted[1:]):
            ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.options, ctx.summed = (shaping, dtype), summed
        hidden_grad, weight_grad, bias_grad = ctx.grads = (
            _zeros(hidden, wanted[0]),
            _zeros(weight, wanted[1] and summed),
            _zeros(bias, wanted[2] and summed),
        )
        for chunk, grad in head.chunks(differentiate=differentiate):
            if hidden_grad is not None:
                hidden_grad[chunk] = grad @ head.weight
            head.add_gradients(chunk, grad, weight_grad, bias_grad)
            del grad
        ctx.mark_non_differentiable(head.correct)
        return head.log_probs, head.correct

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
        hidden_grad, *head_grads = ctx.grads
        del ctx.grads
        if hidden_grad is not None:
            hidden_grad.mul_(-upstream[:, None])
        # A sum hands back one number, expanded. Comparing values would wait for the device.
        if ctx.summed and (len(upstream) == 1 or upstream.stride(0) == 0):
            head_grads = [grad if grad is None else grad.mul_(-upstream[0]) for grad in head_grads]
        elif any(ctx.needs_input_grad[1:3]):
            hidden, weight, bias, targets = ctx.saved_tensors
            head = _Head(hidden, weight, bias, targets, *ctx.options)
            head_grads = list(map(_zeros, (weight, bias), ctx.needs_input_grad[1:3]))
            for chunk, grad in head.chunks(differentiate=True):
                head.add_gradients(chunk, grad.mul_(-upstream[chunk, None]), *head_grads)
        return hidden_grad, *head_grads, None, None, None, None, None


class _Head:
    """One pass over the logits. It fills `log_probs` and `correct` as it goes."""

    def __init__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        shaping: LogitShaping,
        dtype: torch.dtype,
    ) -> None:
        self.hidden, self.weight = hidden.to(dtype), weight.to(dtype)
        self.bias = bias if bias is None else bias.to(dtype)
        self.targets, self.shaping = targets, shaping
        self.log_probs = torch.empty_like(targets, dtype=torch.float32)
        self.correct = torch.empty_like(targets, dtype=torch.bool)

    def chunks(self, *, differentiate: bool) -> Iterator[tuple[slice, torch.Tensor]]:
        """If asked, gives each chunk of tokens with their gradients at the head's output."""
        tokens, most = len(self.targets), logits_per_chunk(on_gpu=not self.hidden.is_cpu)
        chunks = -(-tokens // max(1, most // len(self.weight)))
        rows = -(-tokens // chunks)
        for start in range(0, tokens, rows):
            chunk = slice(start, start + rows)
            wanted = self.targets[chunk, None]
            self.log_probs[chunk], self.correct[chunk], grad, at_target = _scored(
                F.linear(self.hidden[chunk], self.weight, self.bias),
                wanted,
                **vars(self.shaping),
                differentiate=differentiate,
            )
            if differentiate:
                yield chunk, grad.scatter_(1, wanted, at_target)
                del grad

    def add_gradients(
        self,
        chunk: slice,
        grad: torch.Tensor,
        weight_grad: torch.Tensor | None,
        bias_grad: torch.Tensor | None,
    ) -> None:
        if weight_grad is not None:
            weight_grad += grad.T @ self.hidden[chunk]
        if bias_grad is not None:
            bias_grad += grad.sum(0)


@Compiled
def _scored(
    logits: torch.Tensor, wanted: torch.Tensor, *, scale: float, cap: Any, differentiate: bool
) -> tuple[torch.Tensor | None, ...]:
    """The target's log-probability and whether it leads; then the gradient, and apart that at the target."""
    shaped, slope = logits.float(), None
    if cap is not None:
        squashed = torch.tanh(shaped * (scale / cap))
        shaped, slope = squashed * cap, (1 - squashed.square()) * scale
    elif scale != 1:
        shaped, slope = shaped * scale, shaped.new_full((), scale).expand_as(shaped)
    top, likeliest = shaped.max(1, keepdim=True)
    odds = (shaped - top).exp_()
    total = odds.sum(1, keepdim=True)
    own = shaped.gather(1, wanted) - top - total.log()
    scores = own[:, 0], (likeliest == wanted)[:, 0]
    if not differentiate:
        return *scores, None, None
    grad, at_target = odds.div_(total), own.expm1()
    if slope is not None:
        grad, at_target = grad.mul_(slope), at_target * slope.gather(1, wanted)
    return *scores, grad.to(logits.dtype), at_target.to(logits.dtype)


def _zeros(like: torch.Tensor | None, wanted: bool) -> torch.Tensor | None:
    return torch.zeros_like(like, dtype=torch.float32) if wanted and like is not None else None
