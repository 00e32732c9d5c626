"""Streams answers from a run's result, or from its base, in this process and on one device."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import BaseStreamer

from trainers.adapter import WEIGHTS_FILE, Adapter, read_spec
from trainers.forward import mixed_precision
from trainers.generation import greedily
from trainers.job import ModelSpec
from trainers.loading import compute_dtype, load_model
from trainers.merging.changes import check_fit
from trainers.merging.stored import StoredTensors


class Talker:
    """Decodes as the blind test does: greedily, whatever the model's own settings say."""

    def __init__(
        self, base: ModelSpec | None, tuned: ModelSpec | Path, device: torch.device
    ) -> None:
        """`tuned` is an adapter's folder, or a whole model; that needs `base` only to compare."""
        self._device = device
        self._adapter: Adapter | None = None
        self._base: Any = None
        self._whole: Any = None
        if isinstance(tuned, ModelSpec):
            self._whole = self._load(tuned)
            self._base = base and self._load(base)
            return
        assert base is not None
        self._folder, self._spec = tuned, read_spec(tuned)
        stored = StoredTensors([tuned / WEIGHTS_FILE])
        self._tensors = {name: stored.read(name) for name in stored.shapes}
        self._base = self._load(base, self._spec.saved_modules if base.quantize else ())
        self._model(tuned=True)

    @torch.no_grad()
    def answer(
        self,
        prompt: Sequence[int],
        stop_tokens: Sequence[int],
        max_new_tokens: int,
        on_token: Callable[[int], None],
        *,
        tuned: bool,
    ) -> bool:
        """Gives whether the answer came to its end. The stop token is not passed on."""
        input_ids = torch.tensor([list(prompt)], device=self._device)
        with mixed_precision(self._device, self._dtype):
            outputs = self._model(tuned=tuned).generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                **greedily(stop_tokens, max_new_tokens),
                streamer=_Streamer(stop_tokens, on_token),
            )
        return int(outputs[0, -1]) in stop_tokens

    def _load(self, spec: ModelSpec, unquantized: tuple[str, ...] = ()) -> PreTrainedModel:
        self._dtype = compute_dtype(spec.dtype, self._device)
        model = load_model(spec, self._dtype, self._device, unquantized=unquantized)
        model.generation_config = GenerationConfig()
        return model

    def _model(self, *, tuned: bool) -> PreTrainedModel:
        if self._whole is not None:
            return self._whole if tuned else self._base
        if tuned and self._adapter is None:
            adapter = Adapter(self._base, self._spec, 0, self._device, torch.Tensor.detach)
            check_fit(adapter, {n: t.shape for n, t in self._tensors.items()}, self._folder)
            for name, tensor in (adapter.parameters | adapter.buffers).items():
                tensor.requires_grad_(False).copy_(self._tensors[name])
            self._adapter = adapter
        elif not tuned and self._adapter is not None:
            self._adapter.remove()
            self._adapter = None
        return self._base.eval()


class _Streamer(BaseStreamer):
    def __init__(self, stop_tokens: Sequence[int], on_token: Callable[[int], None]) -> None:
        self._stop_tokens, self._on_token = stop_tokens, on_token

    def put(self, value: torch.Tensor) -> None:
        is_prompt = value.ndim == 2
        if not is_prompt and (token := int(value)) not in self._stop_tokens:
            self._on_token(token)

    def end(self) -> None:
        pass
