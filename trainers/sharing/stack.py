"""The members' LoRA factors and AdamW's moments, in tensors that have one line for each member.

Smaller ranks are padded with zeros. Those get no gradient, and so stay zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from trainers.engines.base import MOMENTS, Moment, OptimizerState
from trainers.job import OptimizerSpec
from trainers.modeling.adapter import NAME, Adapter
from trainers.modeling.expert_lora import by_expert

# A norm is summed in blocks, since one sum over millions of values loses digits on CPU.
BLOCK = 1024


@dataclass(frozen=True)
class Target:
    """What one pair of factors adapts."""

    module: nn.Module
    weight: str | None
    """For fused experts, which of their weights."""


class Stack:
    def __init__(
        self, model_layers: Sequence[LoraLayer], rank: int, members: int, device: torch.device
    ) -> None:
        """The layers are any member's, and `rank` is the largest."""
        self.targets = [
            Target(layer.get_base_layer(), getattr(layer, "parameter_name", None))
            for layer in model_layers
        ]
        factors = (factor for layer in model_layers for factor in _factors_of(layer))
        self._shapes = [(len(factor), rank, factor.shape[2]) for factor in factors]
        sizes = list(map(math.prod, self._shapes))
        self._sizes = [*sizes, -sum(sizes) % BLOCK]
        self._starts = list(accumulate(sizes, initial=0))
        self._held = {
            kind: torch.zeros(members, sum(self._sizes), device=device) for kind in (None, *MOMENTS)
        }
        self._order = list(range(members))
        """The member in each line."""

    def bring_forward(self, members: Sequence[int]) -> torch.Tensor:
        """Gives their weights, which are then the first lines: a view, that a step can change in place."""
        if self._order[: len(members)] != list(members):
            order = [*members, *(member for member in self._order if member not in members)]
            lines, self._order = list(map(self._order.index, order)), order
            for kind, tensor in self._held.items():
                self._held[kind] = tensor[lines]
        return self._held[None][: len(members)]

    def factors(self, lines: torch.Tensor) -> list[torch.Tensor]:
        """Views by line, expert, rank and width: each target's `down`, and then its `up`."""
        pieces = lines.split(self._sizes, 1)
        return [
            piece.unflatten(1, shape) for piece, shape in zip(pieces, self._shapes, strict=False)
        ]

    def factor(self, member: int, place: int, moment: Moment | None) -> torch.Tensor:
        line, start = self._held[moment][self._order.index(member)], self._starts[place]
        return line[start : start + self._sizes[place]].view(self._shapes[place])

    @torch.no_grad()
    def update(
        self,
        gradient: torch.Tensor,
        specs: Sequence[OptimizerSpec],
        rates: Sequence[float],
        step: int,
    ) -> torch.Tensor:
        """Clipping and AdamW for the first lines, each with its own settings. Gives the norms."""
        weights, mean, square = (tensor[: len(specs)] for tensor in self._held.values())
        settings = [
            (
                spec.max_grad_norm or math.inf,
                1 - lr * spec.weight_decay,
                *(1 - beta for beta in spec.betas),
                lr / (1 - spec.betas[0] ** step) * (root := math.sqrt(1 - spec.betas[1] ** step)),
                spec.eps * root,
            )
            for spec, lr in zip(specs, rates, strict=True)
        ]
        columns = torch.tensor(settings).T[..., None].to(weights.device, non_blocking=True)
        max_norm, kept, mean_rate, square_rate, size, eps = columns
        blocks = torch.linalg.vector_norm(gradient.unflatten(1, (-1, BLOCK)), dim=2)
        norms = torch.linalg.vector_norm(blocks, dim=1, keepdim=True, dtype=torch.float64)
        gradient.mul_((max_norm / (norms.float() + 1e-6)).clamp_(max=1))
        mean.lerp_(gradient, mean_rate)
        square.lerp_(gradient.square_(), square_rate)
        direction = torch.div(mean, torch.sqrt(square, out=gradient).add_(eps), out=gradient)
        if any(spec.weight_decay for spec in specs):
            weights.mul_(kept)
        weights.addcmul_(direction, size, value=-1)
        return norms[:, 0]


class Line(OptimizerState):
    """One member's part of the stack. It takes over the adapter's values, and leaves it only shapes."""

    loss_scale = 1.0

    def __init__(self, stack: Stack, member: int, adapter: Adapter) -> None:
        self._stack, self._member = stack, member
        self._rank, self.scale = adapter.layers[0].r[NAME], adapter.layers[0].scaling[NAME]
        weights = (lora[NAME].weight for one in adapter.layers for lora in (one.lora_A, one.lora_B))
        self._places = {parameter: place for place, parameter in enumerate(weights)}
        for parameter in self._places:
            self.write(parameter, parameter.detach())
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    def read(self, parameter: nn.Parameter, moment: Moment | None = None) -> torch.Tensor:
        return self._own(parameter, moment).reshape(parameter.shape)

    def write(
        self, parameter: nn.Parameter, value: torch.Tensor, moment: Moment | None = None
    ) -> None:
        own = self._own(parameter, moment)
        own.copy_(value.reshape(own.shape))

    def _own(self, parameter: nn.Parameter, moment: Moment | None) -> torch.Tensor:
        """A view whose elements are in PEFT's order."""
        place = self._places[parameter]
        own = self._stack.factor(self._member, place, moment)[:, : self._rank]
        return own.permute(2, 1, 0) if place % 2 else own

    def set_step_count(self, steps: int) -> None:
        """`Stack.update` is told the step."""

    def set_loss_scale(self, scale: float) -> None:
        """Passes are not shared in float16."""


def _factors_of(layer: LoraLayer) -> tuple[torch.Tensor, torch.Tensor]:
    return by_expert(layer.lora_A[NAME].weight, layer.lora_B[NAME].weight, layer.r[NAME])
