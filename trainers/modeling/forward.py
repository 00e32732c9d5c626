"""The forward pass of a micro-batch, from tokens to log-probabilities."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from trainers.batching.batches import Batch
from trainers.distributed.mesh import ALONE, Axis
from trainers.kernels.log_probs import LogitShaping, head_log_probs
from trainers.modeling.attention import PACKED_ATTENTION
from trainers.modeling.delta_net import pack_delta_nets
from trainers.modeling.divided_rows import DividedRows
from trainers.modeling.fused_layers import fused_layers
from trainers.modeling.patching import forward_replaced
from trainers.modeling.routing import RouterWatch
from trainers.modeling.token_rows import head_weight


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
    cp: Axis = ALONE,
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
        head = live_head(model)
        assert head is not None

        def log_probs(states: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
            precise = torch.promote_types(dtype, head.weight.dtype)  # Some heads stay float32.
            alike = summed and cp.size == 1
            return head_log_probs(
                states, head_weight(head), head.bias, targets, shaping, precise, summed=alike
            )

        # One call of the head, whatever the number of chunks: ZeRO-3 gathers at each call.
        with forward_replaced(head, log_probs):
            if cp.size > 1:
                return _over_stretches(head, hidden, batch, copies)
            return head(
                _scored(hidden, batch.scored_slots, copies), _repeated(batch.targets, copies)
            )

    def whole(batch: Batch, copies: int) -> tuple[torch.Tensor, ...]:
        logits = plain_forward(input_ids=_repeated(batch.input_ids, copies), use_cache=False).logits
        logits, targets = (
            _scored(logits, batch.scored_slots, copies).float(),
            _repeated(batch.targets, copies),
        )
        return -F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets

    def score(batch: Batch, copies: int = 1) -> Scores:
        if divided:
            divided.stretches = batch.stretches
        if routers is not None and model.training:
            routers.begin(batch, copies)
        log_probs, correct = (chunked if mode.chunked_logits else whole)(batch, copies)
        balance = routers.end() if routers is not None and model.training else None
        return Scores(log_probs, correct, log_probs.new_zeros(()) if balance is None else balance)

    with fused_layers(model), forward_replaced(model, score), ExitStack() as undo:
        divided = DividedRows(model, undo, packed=mode.packed) if cp.size > 1 else None
        if mode.packed:
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation(PACKED_ATTENTION)
            pack_delta_nets(model, undo)
        yield


def _over_stretches(
    head: nn.Module, hidden: torch.Tensor, batch: Batch, copies: int
) -> tuple[torch.Tensor, ...]:
    """Each rank scores the tokens that it holds, and all get all the scores."""
    assert batch.scored_targets is not None
    axis, count = batch.stretches.axis, len(batch.targets)
    # A stretch may have no labelled token, so each scores a spare one.
    slots, places = (
        F.pad(batch.scored_slots, (0, 1)),
        F.pad(batch.scored_targets, (0, 1), value=count),
    )
    targets = _repeated(F.pad(batch.targets, (0, 1))[places], copies)
    own = torch.stack(head(_scored(hidden, slots, copies), targets)).view(2, copies, -1)
    spread = own.new_zeros(2, copies, count + 1).index_copy(2, places, own)[..., :count]
    log_probs, correct = axis.total(spread).flatten(1)
    return log_probs, correct.bool()


def _repeated(tensor: torch.Tensor, copies: int) -> torch.Tensor:
    return tensor.expand(copies, *tensor.shape).flatten(0, 1)


def _scored(states: torch.Tensor, slots: torch.Tensor, copies: int) -> torch.Tensor:
    return states.reshape(copies, -1, states.shape[-1])[:, slots].flatten(0, 1)


def live_head(model: PreTrainedModel) -> nn.Linear | None:
    """The head that the forward pass uses, if it is one plain matrix product."""
    head = model.get_output_embeddings()
    if copies := getattr(head, "modules_to_save", None):
        (head,) = copies.values()
    return head if isinstance(head, nn.Linear) else None
