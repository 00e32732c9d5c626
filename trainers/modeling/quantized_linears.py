"""Loads the linear layers of files that were quantized beforehand, so that they stay so.

transformers would hand them to each tool's own layers. So it is told of no quantization, and loads the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from trainers.events import WorkerError
from trainers.kernels.packing import Packing, Verbatim
from trainers.modeling.experts import PACKINGS, packing_of
from trainers.modeling.module_map import map_modules
from trainers.modeling.quantized_experts import packable_experts
from trainers.modeling.stored_names import StoredNames
from trainers.storage.stored_tensors import StoredTensors


class QuantizedLinears:
    def __init__(self, shapes: PreTrainedModel, stored: StoredTensors) -> None:
        stored.check_scales()
        self._stored, self._root = stored, type(shapes)
        self._plain = set(map_modules(shapes).linears)
        names, known, experts = StoredNames(shapes), shapes.state_dict(), packable_experts(shapes)
        self._sources: dict[str, str] = {}
        for name in stored.quantized:
            if (place := names.destination(name)).key not in known or place.key in experts:
                continue
            path = place.key.removesuffix(".weight")
            fits = not place.converted and known[place.key].shape == stored.shapes[name]
            if not (
                fits and path != place.key and isinstance(shapes.get_submodule(path), nn.Linear)
            ):
                raise WorkerError(
                    f"{stored.files[name]}: {name} is quantized, and is not the weight of one of this "
                    "model's linear layers as it stands. Use the unquantized model."
                )
            self._sources[path] = name

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """In a model that is built within this, their weights are no parameters."""

        def demote(parent: nn.Module, name: str, child: nn.Module) -> None:
            whole = type(parent).__name__ == self._root.__name__ and child is not None
            for path, module in child.named_modules(prefix=name) if whole else ():
                if path in self._sources and isinstance(module, nn.Linear):
                    weight = module.weight.detach()
                    del module.weight
                    vars(module)["weight"] = weight

        with nn.modules.module.register_module_module_registration_hook(demote):
            yield

    def fill(
        self, model: nn.Module, dtype: torch.dtype, device: torch.device, unpacked: set[str] | None
    ) -> None:
        """The weights named in `unpacked` are not left quantized. If it is None, none is."""
        for path, module in model.named_modules():
            if path not in self._sources or not isinstance(module, nn.Linear):
                continue
            quantized = self._stored.quantized[self._sources[path]]
            packing, line = Verbatim.of([quantized], dtype)
            weight = line.to(device)
            if unpacked is None or f"{path}.weight" in unpacked or path not in self._plain:
                weight = packing.unpack(weight[None])[0]
            else:
                vars(module)[PACKINGS] = {"weight": packing}
                module.forward = partial(_forward, module)  # type: ignore[method-assign]
            del module.weight
            module.weight = nn.Parameter(weight, requires_grad=False)
            self._stored.release()


def unpacked_line(line: torch.Tensor, packing: Packing) -> torch.Tensor:
    return packing.unpack(line[None])[0]


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if (packing := packing_of(layer, "weight", layer.weight)) is None:
        return F.linear(inputs, layer.weight, layer.bias)
    outputs = _Product.apply(inputs.to(packing.dtype), layer.weight, packing)
    return (outputs if layer.bias is None else outputs + layer.bias).to(inputs.dtype)


class _Product(torch.autograd.Function):
    """The weight is unpacked in each direction, and never kept."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, line: torch.Tensor, packing: Packing) -> Any:
        ctx.weight = partial(unpacked_line, line, packing)
        return F.linear(inputs, ctx.weight())

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return upstream @ ctx.weight(), None, None
