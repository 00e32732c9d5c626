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
        self._layers, self._copies = len(routers), 1
        self._load: torch.Tensor | None = None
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

    def begin(self, batch: Batch, copies: int) -> None:
        self._batch, self._copies = batch, copies

    def end(self) -> torch.Tensor | None:
        """The sum of each sequence's balancing loss times its length, if it was asked for."""
        batch, outputs, experts = self._batch, self._outputs, self._experts
        self._batch, self._outputs = None, {}
        assert batch is not None
        zeros = partial(torch.zeros, device=self._ranks.device)
        if self._load is None:
            self._load = zeros(self._copies, self._layers, experts)
        picks, probabilities = zeros(2, len(batch.lengths), experts)
        for layer, output in outputs.items():
            logits, chosen = self._read(output, batch)
            ones = torch.ones_like(chosen, dtype=picks.dtype)
            if not batch.filler:
                self._load[:, layer].scatter_add_(1, chosen.flatten(1), ones.flatten(1))
            if self._balance:  # Routers are trained by a job that is alone.
                picks = picks.index_put(
                    (batch.owners[:, None], chosen[0]), ones[0], accumulate=True
                )
                probabilities = probabilities.index_add(
                    0, batch.owners, logits[0].float().softmax(1)
                )
        if not self._balance:
            return None
        picks, probabilities = self._ranks.cp.total(torch.stack([picks, probabilities]))
        per_sequence = (picks * probabilities).sum(1) / batch.bounds.diff()
        return per_sequence.sum() * experts / len(outputs) ** 2

    def _read(self, output: tuple[Any, ...], batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """By copy and token. Routers return logits, weights and indices in an order of their own."""
        tensors = [
            tensor.reshape(self._copies, -1, tensor.shape[-1])
            for tensor in output
            if isinstance(tensor, torch.Tensor) and tensor.ndim > 1
        ]
        logits = next(t for t in tensors if t.is_floating_point() and t.shape[2] == self._experts)
        chosen = next((t for t in tensors if not t.is_floating_point()), None)
        if chosen is None:
            chosen = logits.topk(self._top_k).indices
        return logits[:, batch.real_slots], chosen[:, batch.real_slots].long()

    def take_load(self) -> list[dict[str, float]]:
        """For each copy, over all ranks since the last call: the busiest expert against an even share."""
        assert self._load is not None
        load, self._load = self._ranks.dp_cp.sum(self._load), None
        busiest = (load.amax(2) / load.mean(2).clamp(min=1e-9)).amax(1)
        pairs = torch.stack([busiest, (load == 0).float().mean((1, 2))], 1).tolist()
        return [{"expert_load_max": most, "experts_idle": idle} for most, idle in pairs]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
