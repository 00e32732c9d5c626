"""Reads one expert's weight at a time from a model's files, however they lay out their experts."""

from collections import defaultdict

import torch
from transformers import PreTrainedModel

from trainers.modeling.stored_names import StoredNames
from trainers.storage.quantized_formats import QuantizedWeight
from trainers.storage.stored_tensors import StoredTensors


class ExpertFiles:
    """A key is a fused weight's name in the loaded model."""

    def __init__(self, skeleton: PreTrainedModel, stored: StoredTensors) -> None:
        self._stored, self._names = stored, StoredNames(skeleton)
        self._parts: dict[tuple[str, int | None], dict[int, str]] = defaultdict(dict)
        self._rearranged: dict[str, list[str]] = defaultdict(list)
        self._converted: dict[str, torch.Tensor] = {}
        for name in stored.shapes:
            place = self._names.destination(name)
            if part := place.expert_part:
                self._parts[place.key, part.expert][part.part] = name
            elif place.converted:
                self._rearranged[place.key].append(name)
            else:
                self._parts[place.key, None][0] = name

    def read(self, key: str, expert: int) -> torch.Tensor:
        if sources := self._sources(key, expert):
            return torch.cat([self._stored.read(*source) for source in sources])
        if key not in self._converted:
            tensors = {name: self._stored.read(name) for name in self._rearranged[key]}
            self._converted = self._names.convert(tensors)
        return self._converted[key][expert]

    def read_quantized(self, key: str, expert: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Its values and their grid of scales, if the files hold it so."""
        sources = self._sources(key, expert)
        if not sources or any(name not in self._stored.scales for name, _ in sources):
            return None
        values, scales = zip(*(self._stored.read_quantized(*s) for s in sources), strict=True)
        return _joined(values), _joined(torch.atleast_2d(scales))

    def quantized_weights(self, key: str, expert: int) -> list[QuantizedWeight]:
        """Those that make its rows, if a tool has quantized them all."""
        found = [self._stored.quantized.get(name) for name, _ in self._sources(key, expert)]
        return [weight for weight in found if weight] if all(found) else []

    def is_transposed(self, key: str) -> bool:
        """Whether `read_quantized` gives the transpose of the model's weight."""
        return any(name in self._stored.transposed for name, _ in self._sources(key, 0))

    def holds(self, key: str, experts: int) -> bool:
        counts = {len(self._sources(key, expert)) for expert in range(experts)}
        return key in self._rearranged or (len(counts) == 1 and 0 not in counts)

    def release(self) -> None:
        self._converted = {}
        self._stored.release()

    def _sources(self, key: str, expert: int) -> list[tuple[str, int | None]]:
        """The stored tensors that make its rows, each with the slice to take."""
        if fused := self._parts.get((key, None)):
            return [(fused[0], expert)]
        return [(name, None) for _, name in sorted(self._parts.get((key, expert), {}).items())]


def _joined(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """As bytes, since not every dtype of 8 bits can be joined."""
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts]).view(parts[0].dtype)
