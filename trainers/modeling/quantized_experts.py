"""Loads fused experts so that they stay quantized: in NF4, or in the format of their files.

transformers leaves them out of NF4, and unpacks the others for training. So it does not load them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trainers.events import WorkerError
from trainers.kernels.packing import NF4_BLOCK, Nf4, Packing, Scaled, Verbatim
from trainers.modeling.expert_files import ExpertFiles
from trainers.modeling.experts import PACKINGS, choose_factored_experts, experts_forward
from trainers.modeling.module_map import EXPERT_WEIGHTS, map_modules
from trainers.storage.stored_tensors import StoredTensors

Owned = Callable[[int], range]
"""Of that many experts, those that this rank will keep."""


def packable_experts(shapes: PreTrainedModel) -> list[str]:
    """The fused weights, if they run through transformers' interface and fill whole blocks of NF4."""
    keys = map_modules(shapes).expert_parameters
    modules = (shapes.get_submodule(key.rpartition(".")[0]) for key in keys)
    whole = not any(math.prod(shapes.get_parameter(key).shape[1:]) % NF4_BLOCK for key in keys)
    standard = keys and whole and all(hasattr(module, "has_gate") for module in modules)
    with ExitStack() as undo:
        return keys if standard and choose_factored_experts(shapes, undo) else []


class QuantizedExperts:
    def __init__(
        self, shapes: PreTrainedModel, folder: Path, stored: StoredTensors, *, nf4: bool
    ) -> None:
        self._folder, self._nf4, self._files = folder, nf4, ExpertFiles(shapes, stored)
        self._waiting: dict[nn.Module, list[str]] = {}

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """In a model that is built within this, their weights are no parameters."""

        def demote(_parent: nn.Module, name: str, module: nn.Module) -> None:
            if name == "experts" and hasattr(module, "has_gate"):
                weights = dict(module.named_parameters(recurse=False))
                self._waiting[module] = [leaf for leaf in weights if leaf in EXPERT_WEIGHTS]
                for leaf in self._waiting[module]:
                    delattr(module, leaf)
                    setattr(module, leaf, weights[leaf].detach())

        with nn.modules.module.register_module_module_registration_hook(demote):
            yield

    def fill(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        device: torch.device,
        owned: Owned | None,
        *,
        unpack: bool,
    ) -> None:
        """With `owned`, the weights are made on the host, and only those experts have values."""
        for path, module in model.named_modules():
            for leaf in self._waiting.get(module, ()):
                count, *shape = getattr(module, leaf).shape
                if not self._files.holds(key := f"{path}.{leaf}", count):
                    raise WorkerError(
                        f"{self._folder} lacks some of the experts of {key}. Check that config.json "
                        "and the weights belong together."
                    )
                lines: Any = None
                formats: set[Packing | None] = set()
                # A rank that owns none reads one, to learn the format.
                for expert in (owned(count) if owned else range(count)) or [0]:
                    packing, line = self._packed(key, expert, tuple(shape), dtype, device)
                    if packing and unpack:
                        line, packing = packing.unpack(line[None])[0], None
                    formats.add(packing)
                    if len(formats) > 1:
                        raise WorkerError(
                            f"{self._folder}: the experts of {key} are not all quantized alike. "
                            "Use the unquantized model."
                        )
                    if lines is None:
                        lines = line.new_empty(
                            count, *line.shape, device="cpu" if owned else device
                        )
                    lines[expert] = line
                if packing:
                    vars(module).setdefault(PACKINGS, {})[leaf] = packing
                setattr(module, leaf, nn.Parameter(lines, requires_grad=False))
                module.forward = partial(experts_forward, module)
                self._files.release()

    def _packed(
        self,
        key: str,
        expert: int,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Packing | None, torch.Tensor]:
        if weights := self._files.quantized_weights(key, expert):
            verbatim, line = Verbatim.of(weights, dtype)
            self._check(key, verbatim.shape, shape)
            return verbatim, line
        if stored := self._files.read_quantized(key, expert):
            (values, scales), transposed = stored, self._files.is_transposed(key)
            found = (len(values), values.shape[1] * (1 + (values.dtype == torch.int8)))
            self._check(key, found[::-1] if transposed else found, shape)
            scaled = Scaled(shape, dtype, values.dtype, scales.dtype, scales.shape, transposed)
            return scaled, scaled.pack(values, scales)
        self._check(key, (weight := self._files.read(key, expert)).shape, shape)
        if self._nf4:
            return (nf4 := Nf4(shape, dtype)), nf4.pack(weight.to(device))
        return None, weight.to(dtype)  # Some FP8 files leave a few layers as they were.

    def _check(self, key: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if tuple(found) != shape:
            raise WorkerError(
                f"{self._folder}: an expert of {key} has the shape {tuple(found)}, and the model's "
                f"is {shape}. Check that config.json and the weights belong together."
            )
