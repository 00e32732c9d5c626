"""One rank's part in a pipeline that answers: hidden states go forward, and tokens come back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from trainers.modeling.partial_model import Absent

LayerOutput = torch.Tensor | tuple[torch.Tensor | None, ...]


@dataclass(frozen=True)
class Link:
    """A rank among the neighbours that hold one copy of the model."""

    rank: int
    members: range
    device: torch.device

    def send(self, output: LayerOutput) -> None:
        """Each model has its own shapes and precisions between layers, so those go ahead."""
        parts = output if isinstance(output, tuple) else (output,)
        forms = [None if part is None else (tuple(part.shape), part.dtype) for part in parts]
        dist.send_object_list([(isinstance(output, tuple), forms)], self.rank + 1)
        for part in parts:
            if part is not None:
                dist.send(part.contiguous(), self.rank + 1)

    def receive(self) -> LayerOutput:
        header: list[Any] = [None]
        dist.recv_object_list(header, self.rank - 1)
        several, forms = header[0]
        parts = [form and torch.empty(form[0], dtype=form[1], device=self.device) for form in forms]
        for part in parts:
            if part is not None:
                dist.recv(part, self.rank - 1)
        return tuple(parts) if several else parts[0]

    def from_last(self, tensor: torch.Tensor) -> torch.Tensor:
        """The value on the rank that has the logits. No process group is needed for each copy."""
        *others, last = self.members
        if self.rank != last:
            dist.recv(tensor, last)
            return tensor
        for other in others:
            dist.send(tensor, other)
        return tensor


def connect(layers: Sequence[nn.Module], link: Link) -> None:
    """Makes the stand-ins among a model's layers give what the real ones would."""
    own = [index for index, layer in enumerate(layers) if not isinstance(layer, Absent)]
    latest: LayerOutput | None = None

    def skip(index: int, *args: Any, **kwargs: Any) -> LayerOutput | None:
        nonlocal latest
        if index == 0:
            latest = link.receive()
        _count_tokens(index, [*args, *kwargs.values()])
        return latest

    def hand_on(_layer: nn.Module, _inputs: object, output: LayerOutput) -> None:
        nonlocal latest
        link.send(latest := output)

    for index, layer in enumerate(layers):
        if isinstance(layer, Absent):
            layer.forward = partial(skip, index)
    if own[-1] < len(layers) - 1:
        layers[own[-1]].register_forward_hook(hand_on)


def _count_tokens(index: int, arguments: list[Any]) -> None:
    """Masks are sized by the first cache layer of each kind, which may be one of those absent."""
    cache = next((value for value in arguments if isinstance(value, Cache)), None)
    if cache is None or index >= len(cache.layers):
        return
    kinds = [type(layer) for layer in cache.layers[: index + 1]]
    if kinds.index(kinds[-1]) == index and isinstance(cache.layers[index], CacheLayerMixin):
        states = next(value for value in arguments if isinstance(value, torch.Tensor))
        marks = states.new_zeros(len(states), 1, states.shape[1], 1)
        cache.update(marks, marks, index)
