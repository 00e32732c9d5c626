"""Cross-entropy straight from hidden states, a chunk of logits at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from trainers.job import LOGITS_PER_CHUNK
from trainers.kernels.matmul import product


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


class HeadLoss(torch.autograd.Function):
    """Gives the summed loss, each token's loss, and how many tokens were predicted right.

    Gradients are taken during the forward pass, so logits are neither kept nor computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        shaping: LogitShaping,
        dtype: torch.dtype,
        differentiate: bool,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        inputs = (hidden, weight, bias)
        hidden_grad, weight_grad, bias_grad = ctx.grads = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if differentiate and wanted and tensor is not None
            else None
            for tensor, wanted in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        losses = hidden.new_empty(len(targets), dtype=torch.float32)
        correct = targets.new_zeros(())
        chunks = -(-len(targets) // max(1, LOGITS_PER_CHUNK // len(weight)))
        rows = -(-len(targets) // chunks)
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            wanted = targets[chunk, None]
            logits = product(
                hidden[chunk], weight, bias if bias is None else bias.to(dtype)
            ).float()
            slope: torch.Tensor | float = shaping.scale
            if shaping.cap is not None:
                squashed = torch.tanh(logits.mul_(shaping.scale / shaping.cap))
                logits, slope = squashed * shaping.cap, (1 - squashed.square()) * shaping.scale
            elif shaping.scale != 1:
                logits.mul_(shaping.scale)
            correct += (logits.argmax(1, keepdim=True) == wanted).sum()
            # On CPU a second tensor of this size would be mapped afresh, page by page.
            log_probs = torch.log_softmax(logits, 1, out=logits if logits.is_cpu else None)
            losses[chunk] = -log_probs.gather(1, wanted)[:, 0]
            if not differentiate:
                continue
            grad = log_probs.exp_().scatter_add_(1, wanted, log_probs.new_full(wanted.shape, -1))
            grad = (grad if shaping == LogitShaping() else grad.mul_(slope)).to(dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = product(grad, weight.T)
            if weight_grad is not None:
                weight_grad += grad.T @ hidden[chunk]
            if bias_grad is not None:
                bias_grad += grad.sum(0)
        ctx.mark_non_differentiable(losses, correct)
        return losses.sum(), losses, correct

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
        grads = [None if grad is None else grad.mul_(upstream) for grad in ctx.grads]
        del ctx.grads
        return (*grads, None, None, None, None)
