"""Adds each member's LoRA update to its own copy of the batch. The base's product is one for all."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from trainers.distributed.expert_parallel import mesh_of_experts
from trainers.distributed.shards import own_shard
from trainers.events import WorkerError
from trainers.modeling.experts import Factors, choose_factored_experts
from trainers.modeling.lora_linear import LoraForward, join_siblings
from trainers.modeling.patching import forward_replaced
from trainers.sharing.stack import Target


class StackedLayers:
    """Its layers stay in the model until `cleanup`."""

    def __init__(
        self, model: PreTrainedModel, targets: Sequence[Target], dropout: float, cleanup: ExitStack
    ) -> None:
        self._dropout = dropout
        self.factors: Sequence[torch.Tensor] = ()
        """For the next pass, as `Stack.factors` gives them."""
        self.scales = torch.empty(0)
        experts = [target.module for target in targets if target.weight]
        standard = all(hasattr(module, "has_gate") for module in experts)
        if experts and not (standard and choose_factored_experts(model, cleanup)):
            raise WorkerError("This model's experts have code of their own.")
        for place, target in enumerate(targets):
            module = target.module
            forward: Callable[..., Any]
            if target.weight:
                forward = partial(self._experts, target, 2 * place, module.forward)
            else:
                forward = LoraForward(module, module, partial(self._linear, 2 * place), 1, dropout)
            cleanup.enter_context(forward_replaced(module, forward))
        join_siblings(model)

    def _experts(
        self, target: Target, place: int, forward: Callable[..., Any], *inputs: Any, **options: Any
    ) -> Any:
        down, up = (factor.transpose(0, 1) for factor in self.factors[place : place + 2])
        if mesh := mesh_of_experts(target.module.get_parameter(str(target.weight))):
            down, up = own_shard(down, mesh), own_shard(up, mesh)
        factors = {str(target.weight): Factors(down, up, self.scales, self._dropout)}
        return forward(*inputs, **options, **factors)

    def _linear(self, place: int) -> tuple[torch.Tensor, torch.Tensor]:
        down, up = (factor.squeeze(1) for factor in self.factors[place : place + 2])
        return down, up.mT * self.scales.view(-1, 1, 1)
