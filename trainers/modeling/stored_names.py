"""Where a tensor of the published files ends up in the loaded model.

transformers renames tensors as it loads them, and fuses or splits some. Its private rules for
that are used here and nowhere else.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass(frozen=True)
class ExpertPart:
    """Of one expert's slice of a fused weight, the rows are cut in `parts`; this is one of them."""

    expert: int
    part: int
    parts: int


@dataclass(frozen=True)
class Destination:
    key: str
    """In the model's state dict, unless the model has no use for the tensor."""
    converted: bool = False
    """Whether more than its name changes."""
    expert_part: ExpertPart | None = None


class StoredNames:
    def __init__(self, skeleton: PreTrainedModel) -> None:
        """Of a model with no adapter on it."""
        self._model, self._weights = skeleton, skeleton.state_dict()
        rules = get_model_conversion_mapping(skeleton)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}

    def destination(self, stored: str) -> Destination:
        key, pattern = self._renamed(stored)
        if pattern is None:
            return Destination(key)
        rule = self._by_pattern[pattern]
        steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
        stacks = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
        if stacks and (numbers := re.findall(r"\.(\d+)(?=\.)", stored)):
            sources = rule.source_patterns
            return Destination(
                key, True, ExpertPart(int(numbers[-1]), sources.index(pattern), len(sources))
            )
        return Destination(key, True)

    def rearranged(
        self, destinations: Mapping[str, Destination], shapes: Mapping[str, torch.Size]
    ) -> Iterator[tuple[dict[str, torch.Size], dict[str, torch.Tensor]]]:
        """Each group of stored tensors that loading splits or shuffles, and the weights that it
        makes of them, without values."""
        groups: dict[str, dict[str, torch.Size]] = defaultdict(dict)
        for name, destination in destinations.items():
            if destination.converted and destination.expert_part is None:
                groups[destination.key][name] = shapes[name]
        for group in groups.values():
            yield group, self.convert({n: torch.empty(s, device="meta") for n, s in group.items()})

    def convert(self, stored: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What loading makes of tensors that are `converted` and share one destination."""
        rule = None
        for name in sorted(stored, key=dot_natural_key):
            key, pattern = self._renamed(name)
            rule = rule or copy.deepcopy(self._by_pattern[pattern])
            rule.add_tensor(key, name, pattern, stored[name])
        assert rule is not None
        made = rule.convert(key, model=self._model, config=self._model.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in made.items()
        }

    def _renamed(self, stored: str) -> tuple[str, str | None]:
        context = (self._model.base_model_prefix, self._weights)
        key, pattern = rename_source_key(stored, self._renamings, self._converters, *context)
        if key not in self._weights and stored in self._weights:
            return stored, None
        return key, pattern
