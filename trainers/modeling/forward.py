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
    """Of each labelled token."""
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

    Engines hang their hooks on the model's call, so the head has to run inside it.
    """
    plain_forward = model.forward
    shaping = LogitShaping.of(model.config)
    # Llama 4's text model names as its base a part that it lacks, and so gives itself.
    body = getattr(model, "model", model) if model.base_model is model else model.base_model

    def chunked(batch: Batch) -> tuple[torch.Tensor, ...]:
        packing = {"position_ids": batch.position_ids, "packing": batch} if mode.packed else {}
        hidden = body(input_ids=batch.input_ids, use_cache=False, **packing)[0]
        head = live_head(model)
        assert head is not None

        def log_probs(states: torch.Tensor) -> tuple[torch.Tensor, ...]:
            precise = torch.promote_types(dtype, head.weight.dtype)  # Some heads stay float32.
            return head_log_probs(
                states, head.weight, head.bias, batch.targets, shaping, precise, summed=summed
            )

        # One call of the head, whatever the number of chunks: ZeRO-3 gathers at each call.
        with forward_replaced(head, log_probs):
            return head(hidden.flatten(0, 1)[batch.scored_slots])

    def whole(batch: Batch) -> tuple[torch.Tensor, ...]:
        logits = plain_forward(input_ids=batch.input_ids, use_cache=False).logits
        logits = logits.flatten(0, 1)[batch.scored_slots].float()
        losses = F.cross_entropy(logits, batch.targets, reduction="none")
        return -losses, logits.argmax(1) == batch.targets

    def score(batch: Batch) -> Scores:
        if routers is not None and model.training:
            routers.begin(batch)
        log_probs, correct = chunked(batch) if mode.chunked_logits else whole(batch)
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


def live_head(model: PreTrainedModel) -> nn.Linear | None:
    """The head that the forward pass uses, if it is one plain matrix product."""
    head = model.get_output_embeddings()
    if copies := getattr(head, "modules_to_save", None):
        (head,) = copies.values()
    return head if isinstance(head, nn.Linear) else None
