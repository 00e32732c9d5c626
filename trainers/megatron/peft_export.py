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
from safetensors.torch import load_file
from transformers import PreTrainedModel

from trainers.checkpoints.tensor_files import save_tensors
from trainers.events import WorkerError
from trainers.job import LoraSpec, ModelSpec
from trainers.merging.changes import PREFIX, adapted_weight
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

    def as_exported(
        self, folder: Path, exported: Iterable[tuple[str, torch.Tensor]]
    ) -> dict[str, torch.Tensor]:
        """The inverse of `write`. Of `exported`, only the names and shapes count."""
        stored, blank, tensors = load_file(folder / WEIGHTS_FILE), _factors(exported), {}
        if self.left_out or stored.keys() != self._adapter.parameters.keys():
            raise WorkerError(
                "model.adapter: Megatron would adapt other layers than it has. Set parallel.engine=fsdp."
            )
        for weight, modules in self._sources.items():
            a, b = (stored[f"{PREFIX}{self._holders[weight]}.lora_{x}.weight"] for x in "AB")
            experts = [modules] if weight.endswith(".weight") else _by_expert(modules)
            ups = b.unflatten(1, (-1, len(experts))).unbind(2)
            for parts, down, up in zip(experts, a.chunk(len(experts)), ups, strict=True):
                pieces = up.split([len(blank[part]["B"]) for part in parts])
                for part, piece in zip(parts, pieces, strict=True):
                    tensors[f"{PREFIX}{part}.lora_A.weight"] = down.clone()
                    tensors[f"{PREFIX}{part}.lora_B.weight"] = piece.contiguous().clone()
        return tensors


def _factors(exported: Iterable[tuple[str, torch.Tensor]]) -> Factors:
    factors: Factors = defaultdict(dict)
    for key, tensor in exported:
        if match := FACTOR.fullmatch(key):
            factors[match[1]][match[2]] = tensor
    return factors


def _by_expert(modules: list[str]) -> list[list[str]]:
    """Each expert's, the gate before the up projection."""
    found: dict[int, list[str]] = defaultdict(list)
    for module in sorted(modules, key=lambda name: name.endswith(UP_PROJECTIONS)):
        match = EXPERT.search(module)
        assert match is not None
        found[int(match[1])].append(module)
    return [found[index] for index in range(len(found))]


def _fused(modules: list[str], factors: Factors) -> dict[str, torch.Tensor]:
    """An expert's gate and up projections share one A in Megatron, so the rank stays the same."""
    experts = [[factors[module] for module in parts] for parts in _by_expert(modules)]
    ups = [torch.cat([part["B"] for part in parts]) for parts in experts]
    return {
        "A": torch.cat([parts[0]["A"] for parts in experts]),
        "B": torch.stack(ups, 2).flatten(1),
    }
