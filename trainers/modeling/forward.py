"""The forward pass of a micro-batch, from tokens to log-probabilities."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from trainers.batching.batches import Batch
from trainers.kernels.fused_layers import forward_replaced, fused_layers
from trainers.kernels.log_probs import LogitShaping, head_log_probs
from trainers.modeling.attention import PACKED_ATTENTION
from trainers.modeling.routing import RouterWatch


@dataclass(frozen=True)
class StepMode:
    packed: bool
    chunked_logits: bool
    shared_prefixes: bool = False


class Scores(NamedTuple):
    log_probs: torch.Tensor
    """Of each labelled token, for one copy of the batch after another."""
    correct: torch.Tensor
    """For each, whether the model found it the likeliest."""
    balance_sum: torch.Tensor
    """The routers' balancing loss of each sequence, times its length."""


@contextmanager
def scoring(
    model: PreTrainedModel,
    mode: StepMode,
    dtype: torch.dtype,
    routers: RouterWatch | None = None,
    *,
    summed: bool = True,
) -> Iterator[None]:
    """Within this, `model(batch)` gives `Scores`. For `summed`, see `head_log_probs`.

    `model(batch, copies)` repeats the batch along the first dimension, for the adapters of a stack.
    Engines hang their hooks on the model's call, so the head has to run inside it.
    """
    plain_forward = model.forward
    shaping = LogitShaping.of(model.config)
    # Llama 4's text model names as its base a part that it lacks, and so gives itself.
    body = getattr(model, "model", model) if model.base_model is model else model.base_model

    def chunked(batch: Batch, copies: int) -> tuple[torch.Tensor, ...]:
        packing = {}
        if batch.position_ids is not None:
            packing = {"position_ids": _repeated(batch.position_ids, copies), "packing": batch}
        hidden = body(input_ids=_repeated(batch.input_ids, copies), use_cache=False, **packing)[0]
        targets = _repeated(batch.targets, copies)
        head = live_head(model)
        assert head is not None

        def log_probs(states: torch.Tensor) -> tuple[torch.Tensor, ...]:
            precise = torch.promote_types(dtype, head.weight.dtype)  # Some heads stay float32.
            return head_log_probs(
                states, head.weight, head.bias, targets, shaping, precise, summed=summed
            )

        # One call of the head, whatever the number of chunks: ZeRO-3 gathers at each call.
        with forward_replaced(head, log_probs):
            return head(_scored(hidden, batch, copies))

    def whole(batch: Batch, copies: int) -> tuple[torch.Tensor, ...]:
        logits = plain_forward(input_ids=_repeated(batch.input_ids, copies), use_cache=False).logits
        logits, targets = _scored(logits, batch, copies).float(), _repeated(batch.targets, copies)
        return -F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets

    def score(batch: Batch, copies: int = 1) -> Scores:
        if routers is not None and model.training:
            routers.begin(batch, copies)
        log_probs, correct = (chunked if mode.chunked_logits else whole)(batch, copies)
        balance = routers.end() if routers is not None and model.training else None
        return Scores(log_probs, correct, log_probs.new_zeros(()) if balance is None else balance)

    plain_attention = model.config._attn_implementation
    if mode.packed:
        model.set_attn_implementation(PACKED_ATTENTION)
    try:
        with fused_layers(model), forward_replaced(model, score):
            yield
    finally:
        if mode.packed:
            model.set_attn_implementation(plain_attention)


def _repeated(tensor: torch.Tensor, copies: int) -> torch.Tensor:
    return tensor.expand(copies, *tensor.shape).flatten(0, 1)


def _scored(states: torch.Tensor, batch: Batch, copies: int) -> torch.Tensor:
    return states.reshape(copies, -1, states.shape[-1])[:, batch.scored_slots].flatten(0, 1)


def live_head(model: PreTrainedModel) -> nn.Linear | None:
    """The head that the forward pass uses, if it is one plain matrix product."""
    head = model.get_output_embeddings()
    if copies := getattr(head, "modules_to_save", None):
        (head,) = copies.values()
    return head if isinstance(head, nn.Linear) else None
