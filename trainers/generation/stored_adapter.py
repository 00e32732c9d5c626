"""Puts a stored adapter on a model that is to answer, or on as much of the model as is here."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from trainers.merging.changes import PREFIX, check_fit
from trainers.modeling.adapter import WEIGHTS_FILE, Adapter, read_spec
from trainers.modeling.module_map import is_within
from trainers.modeling.partial_model import Absent
from trainers.storage.stored_tensors import StoredTensors

SPARE = "spare_target"


class StoredAdapter:
    def __init__(self, folder: Path) -> None:
        self._folder, self.spec = folder, read_spec(folder)
        self._tensors = StoredTensors([folder / WEIGHTS_FILE])

    def attach(self, model: PreTrainedModel, device_of: Callable[[str], torch.device]) -> Adapter:
        """`device_of` takes a tensor's name in the model."""
        modules = dict(model.named_modules())
        absent = [name for name, module in modules.items() if isinstance(module, Absent)]
        here = [*modules.keys() - absent, *dict(model.named_parameters())]

        def held(suffixes: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(end for end in suffixes if any(name.endswith(end) for name in here))

        spec = replace(
            self.spec,
            modules=(*self.spec.modules, SPARE),
            expert_parameters=held(self.spec.expert_parameters),
            saved_modules=held(self.spec.saved_modules),
        )
        if absent:  # PEFT refuses an adapter with no target, and a rank's layers may have none.
            model.add_module(SPARE, nn.Linear(1, 1, device="meta"))
        adapter = Adapter(model, spec, 0, torch.device("cpu"), torch.Tensor.detach, blank=True)
        adapter.parameters = {n: p for n, p in adapter.parameters.items() if SPARE not in n}

        shapes = self._tensors.shapes.items()
        wanted = {n: shape for n, shape in shapes if not is_within(n.removeprefix(PREFIX), absent)}
        check_fit(adapter, wanted, self._folder)
        for name, tensor in (adapter.parameters | adapter.buffers).items():
            device, value = device_of(name.removeprefix(PREFIX)), self._tensors.read(name)
            tensor.requires_grad_(False).data = value.to(device, tensor.dtype, copy=True)
        return adapter
