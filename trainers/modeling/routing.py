"""Watches a mixture of experts' routers: the load on each expert, and the balancing loss."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from trainers.batching.batches import Batch
from trainers.distributed.ranks import Ranks

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
DEFAULT_BALANCE = 0.001


def expert_count(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    return next((n for key in EXPERT_COUNT_KEYS if (n := getattr(text, key, None))), 0)


class RouterWatch:
    """The balancing loss is transformers' own, taken for each sequence by itself.

    Taken over a micro-batch, it would change with the number of workers.
    """

    def __init__(
        self, routers: list[nn.Module], config: PreTrainedConfig, ranks: Ranks, *, balance: bool
    ) -> None:
        self._experts = expert_count(config)
        self._top_k = getattr(config.get_text_config(), "num_experts_per_tok", 1)
        self._ranks = ranks
        self._balance = balance
        self._load = torch.zeros(len(routers), self._experts, device=ranks.device)
        self._batch: Batch | None = None
        self._outputs: dict[int, Any] = {}
        self._hooks = [
            router.register_forward_hook(partial(self._keep, layer))
            for layer, router in enumerate(routers)
        ]

    def _keep(self, layer: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        # Only kept: recompute runs this again in backward, and must find the same graph.
        if self._batch is not None:
            self._outputs[layer] = output if isinstance(output, tuple) else (output,)

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    def end(self) -> torch.Tensor | None:
        """The sum of each sequence's balancing loss times its length, if it was asked for."""
        batch, outputs = self._batch, self._outputs
        self._batch, self._outputs = None, {}
        assert batch is not None
        picks = self._load.new_zeros(len(batch.lengths), self._experts)
        probabilities = torch.zeros_like(picks)
        for layer, output in outputs.items():
            logits, chosen = self._read(output, batch)
            cells = (batch.owners[:, None] * self._experts + chosen).flatten()
            counts = picks.new_zeros(picks.numel()).index_add_(0, cells, picks.new_ones(len(cells)))
            picks += counts.view_as(picks)
            if not batch.filler:
                self._load[layer] += counts.view_as(picks).sum(0)
            if self._balance:
                probabilities = probabilities.index_add(0, batch.owners, logits.float().softmax(1))
        if not self._balance:
            return None
        per_sequence = (picks * probabilities).sum(1) / batch.bounds.diff()
        return per_sequence.sum() * self._experts / len(outputs) ** 2

    def _read(self, output: tuple[Any, ...], batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Routers return logits, weights and indices in an order of their own."""
        tensors = [t.flatten(0, -2) for t in output if isinstance(t, torch.Tensor) and t.ndim > 1]
        logits = next(t for t in tensors if t.is_floating_point() and t.shape[1] == self._experts)
        chosen = next((t for t in tensors if not t.is_floating_point()), None)
        if chosen is None:
            chosen = logits.topk(self._top_k).indices
        return logits[batch.real_slots], chosen[batch.real_slots].long()

    def take_load(self) -> dict[str, float]:
        """Over all ranks since the last call: the busiest expert against an even share."""
        load = self._ranks.dp.sum(self._load.clone())
        self._load.zero_()
        return {
            "expert_load_max": (load.amax(1) / load.mean(1).clamp(min=1e-9)).max().item(),
            "experts_idle": (load == 0).float().mean().item(),
        }

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
