"""Trains a few tokens' rows of the embeddings and the head, stored as PEFT's trainable tokens are.

PEFT's own layers copy the whole table at each call, and would hide the head from the chunked loss.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from trainers.job import LoraSpec
from trainers.modeling.patching import forward_replaced

HOLDER, ROWS, WITH_ROWS = "token_adapter", "trainable_tokens_delta", "_raysft_with_rows"


def add_token_rows(
    model: PreTrainedModel,
    spec: LoraSpec,
    adapter: str,
    whole: Callable[[nn.Parameter], torch.Tensor] | None,
    undo: ExitStack,
) -> None:
    """They begin as the base's; or without `whole`, as zeros to be filled in."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows: dict[nn.Module, nn.Embedding] = {}
    for name, table in list(model.named_modules()):
        # A pipeline's rank may lack the head.
        held = isinstance(table, nn.Embedding | nn.Linear) and table in (embeddings, head)
        if held and name.endswith(spec.token_tables):
            width = getattr(table.weight, "ds_shape", table.weight.shape)[1]
            values = torch.zeros(len(spec.tokens), width)
            values = whole(table.weight)[list(spec.tokens)].float() if whole else values
            rows[table] = nn.Embedding.from_pretrained(values)
            holder = nn.ModuleDict({ROWS: nn.ModuleDict({adapter: rows[table]})})
            table.add_module(HOLDER, holder)
            undo.callback(delattr, table, HOLDER)
    if embeddings in rows:
        embed = partial(_embed, embeddings, embeddings.forward, _Rows(rows[embeddings], spec))
        undo.enter_context(forward_replaced(embeddings, embed))
        if isinstance(head, nn.Linear) and head.weight is embeddings.weight:
            rows[head] = rows[embeddings]
    if head in rows:
        own = vars(head)[WITH_ROWS] = _Rows(rows[head], spec)
        undo.callback(vars(head).pop, WITH_ROWS)
        undo.enter_context(forward_replaced(head, partial(_score, head, head.forward, own)))


def head_weight(head: nn.Linear) -> torch.Tensor:
    """With the trained rows in it, if there are any."""
    if (rows := vars(head).get(WITH_ROWS)) is None:
        return head.weight
    return head.weight.index_copy(0, *rows.like(head.weight))


class _Rows:
    def __init__(self, table: nn.Embedding, spec: LoraSpec) -> None:
        self._table, self._tokens = table, torch.tensor(spec.tokens, device="cpu")

    def like(self, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens and their rows. The table is called, so that ZeRO-3 gathers it."""
        self._tokens = self._tokens.to(other.device)
        every = torch.arange(len(self._tokens), device=self._table.weight.device)
        return self._tokens, self._table(every).to(other)


def _embed(table: Any, plain: Callable[..., Any], rows: _Rows, ids: torch.Tensor) -> torch.Tensor:
    states = plain(ids)
    tokens, values = rows.like(states)
    found, place = (ids[..., None] == tokens).max(-1)
    scale = torch.as_tensor(getattr(table, "embed_scale", 1)).to(states.dtype)
    return torch.where(found[..., None], F.embedding(place, values) * scale, states)


def _score(head: Any, plain: Callable[..., Any], rows: _Rows, states: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = plain(states)
    tokens, values = rows.like(logits)
    bias = None if head.bias is None else head.bias[tokens]
    return logits.index_copy(-1, tokens, F.linear(states.to(logits), values, bias))
