"""Turns the LoRA factors that mcore-bridge exports into the adapter that the other engines write.

The bridge names them as the published files do, each expert apart. transformers renames modules as
it loads them and fuses the experts.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from trainers.checkpoints.tensor_files import save_tensors
from trainers.events import WorkerError
from trainers.job import LoraSpec, ModelSpec
from trainers.merging.changes import adapted_weight
from trainers.modeling.adapter import WEIGHTS_FILE, Adapter
from trainers.modeling.coverage import coverage
from trainers.modeling.module_map import map_modules
from trainers.modeling.stored_names import StoredNames
from trainers.modeling.targets import shortest_suffixes

FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)$")
UP_PROJECTIONS = ("up_proj", "w3")
Factors = dict[str, dict[str, torch.Tensor]]


class PeftExport:
    """`skeleton` is the model on the meta device; the adapter is put on it."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        spec: LoraSpec,
        exported: Iterable[tuple[str, torch.Tensor]],
    ) -> None:
        module_map, weights = map_modules(skeleton), skeleton.state_dict()
        names = StoredNames(skeleton)
        adaptable = {
            *module_map.expert_parameters,
            *(f"{name}.weight" for name in module_map.linears),
        }
        self._sources: dict[str, list[str]] = defaultdict(list)
        self.left_out: list[str] = []
        for module in _factors(exported):
            key = names.destination(f"{module}.weight").key
            (self._sources[key] if key in adaptable else self.left_out).append(module)

        experts = self._sources.keys() & set(module_map.expert_parameters)
        linears = {key.removesuffix(".weight") for key in self._sources.keys() - experts}
        found = replace(
            spec,
            modules=shortest_suffixes(linears, [name for name, _ in skeleton.named_modules()]),
            expert_parameters=shortest_suffixes(experts, list(weights)),
        )
        with torch.device("meta"):
            self._adapter = Adapter(skeleton, found, 0, torch.device("meta"), torch.Tensor.detach)
        self.coverage = coverage(skeleton, module_map)
        self._holders = {
            adapted_weight(name, module): name
            for name, module in skeleton.named_modules()
            if isinstance(module, LoraLayer)
        }

    def write(
        self, folder: Path, exported: Iterable[tuple[str, torch.Tensor]], model: ModelSpec
    ) -> None:
        factors, tensors = _factors(exported), {}
        for weight, modules in self._sources.items():
            pair = factors[modules[0]] if weight.endswith(".weight") else _fused(modules, factors)
            for letter, tensor in pair.items():
                key = f"base_model.model.{self._holders[weight]}.lora_{letter}.weight"
                if tensor.shape != self._adapter.parameters[key].shape:
                    raise WorkerError(
                        f"Megatron's LoRA on {weight} has no PEFT form. Narrow lora.targets."
                    )
                tensors[key] = tensor.to(
                    torch.float32, memory_format=torch.contiguous_format, copy=True
                )
        save_tensors(folder / WEIGHTS_FILE, tensors)
        self._adapter.write_config(folder, model)


def _factors(exported: Iterable[tuple[str, torch.Tensor]]) -> Factors:
    factors: Factors = defaultdict(dict)
    for key, tensor in exported:
        if match := FACTOR.fullmatch(key):
            factors[match[1]][match[2]] = tensor
    return factors


def _fused(modules: list[str], factors: Factors) -> dict[str, torch.Tensor]:
    """An expert's gate and up projections share one A in Megatron, so the rank stays the same."""
    by_expert: dict[int, list[dict[str, torch.Tensor]]] = defaultdict(list)
    for module in sorted(modules, key=lambda name: name.endswith(UP_PROJECTIONS)):
        match = EXPERT.search(module)
        assert match is not None
        by_expert[int(match[1])].append(factors[module])
    experts = [by_expert[index] for index in range(len(by_expert))]
    ups = [torch.cat([part["B"] for part in parts]) for parts in experts]
    return {
        "A": torch.cat([parts[0]["A"] for parts in experts]),
        "B": torch.stack(ups, 2).flatten(1),
    }
