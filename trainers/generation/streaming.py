"""Streams answers from a run's result, or from its base, in this process and on its devices."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from trainers.generation.decoding import Decoder
from trainers.generation.stored_adapter import StoredAdapter
from trainers.job import ModelSpec, Sampling
from trainers.modeling.adapter import Adapter
from trainers.modeling.loading import compute_dtype, load_model
from trainers.modeling.module_map import is_within
from trainers.modeling.partial_model import load_layers


class Streamer:
    """Decodes as the blind test does, whatever the model's own settings say."""

    def __init__(
        self,
        base: ModelSpec | None,
        tuned: ModelSpec | Path,
        devices: Sequence[torch.device],
        stages: Sequence[int] = (),
    ) -> None:
        """`tuned` is an adapter's folder, or a whole model; that needs `base` only to compare.

        With `stages`, that many layers go to each of the first devices.
        """
        self._devices, self._stages = devices[: len(stages) or 1], stages
        self._layer_devices: dict[str, torch.device] = {}
        self._adapter: Adapter | None = None
        self._base: Any = None
        self._whole: Any = None
        if isinstance(tuned, ModelSpec):
            self._whole = self._load(tuned)
            self._base = base and self._load(base)
            return
        assert base is not None
        self._stored = StoredAdapter(tuned)
        self._base = self._load(base, self._stored.spec.saved_modules if base.quantize else ())
        self.model(tuned=True)

    def answer(
        self,
        prompt: Sequence[int],
        stop_tokens: Sequence[int],
        max_new_tokens: int,
        on_token: Callable[[int], None],
        *,
        tuned: bool,
        sampling: Sampling = Sampling(),  # noqa: B008
        key: int = 0,
    ) -> bool:
        """Gives whether the answer came to its end. The stop token is not passed on."""

        def on_tokens(tokens: list[int]) -> None:
            if tokens[0] not in stop_tokens:
                on_token(tokens[0])

        decoder = Decoder(
            self.model(tuned=tuned), self._dtype, self._devices[-1], sampling=sampling
        )
        [answer] = decoder.decode(
            [np.array(prompt)], stop_tokens, max_new_tokens, on_tokens=on_tokens, keys=[key]
        )
        return answer[-1] in stop_tokens

    def _load(self, spec: ModelSpec, unquantized: tuple[str, ...] = ()) -> PreTrainedModel:
        self._dtype = compute_dtype(spec.dtype, self._devices[-1])
        if len(self._devices) == 1:
            return load_model(spec, self._dtype, self._devices[0], unquantized=unquantized)
        layers, first = {}, 0
        for device, count in zip(self._devices, self._stages, strict=True):
            own, first = range(first, first + count), first + count
            model, names = load_layers(spec, self._dtype, device, own, unquantized=unquantized)
            for name in names[own.start : own.stop]:
                layers[name], self._layer_devices[name] = model.get_submodule(name), device
                layers[name].register_forward_pre_hook(partial(_bring, device), with_kwargs=True)
        text = model.config.get_text_config()
        for name, layer in layers.items():  # Into the last part, which has the head.
            model.set_submodule(name, layer)
            # Each part came with its own config, and an adapter chooses the experts' code in this one.
            for module in layer.modules():
                if isinstance(getattr(module, "config", None), type(text)):
                    module.config = text
        return model

    def _device_of(self, name: str) -> torch.device:
        devices = (d for layer, d in self._layer_devices.items() if is_within(name, [layer]))
        return next(devices, self._devices[-1])

    def model(self, *, tuned: bool) -> PreTrainedModel:
        if self._whole is not None:
            return self._whole if tuned else self._base
        if tuned and self._adapter is None:
            self._adapter = self._stored.attach(self._base, self._device_of)
        elif not tuned and self._adapter is not None:
            self._adapter.remove()
            self._adapter = None
        return self._base


def _bring(device: torch.device, _layer: nn.Module, *inputs: Any) -> Any:
    return _moved(inputs, device)


def _moved(value: Any, device: torch.device) -> Any:
    """A dict with nothing to move stays itself, since some layers fill one for later ones."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) is tuple:
        moved = tuple(_moved(inner, device) for inner in value)
        return value if all(a is b for a, b in zip(value, moved, strict=True)) else moved
    if type(value) is dict:
        values = _moved(own := tuple(value.values()), device)
        return value if values is own else dict(zip(value, values, strict=True))
    return value
