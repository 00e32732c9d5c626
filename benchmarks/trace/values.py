"""Stand-ins for what depends on values, which a trace lacks: files, routing and the probe."""

import copy
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers.modeling_utils

import trainers.engines.passes
import trainers.engines.train_state
import trainers.generation.stored_adapter
from benchmarks.trace.tensors import FakeTensors, aten
from orchestrator.models.model import Model
from trainers.batching.tokens import SCHEMA
from trainers.job import LoraSpec
from trainers.modeling.adapter import Adapter
from trainers.modeling.forward import StepMode
from trainers.storage.model_files import SINGLE_FILE

PACKED_LAYER_TYPES = {"full_attention", "sliding_attention"}


def install(fake: FakeTensors) -> None:
    def even_choice(func: Any, scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Tokens take the experts in turn."""
        values, indices = fake.run(func, scores, *args, **kwargs)
        if not fake.is_fake(indices):
            indices.copy_(torch.arange(indices.numel()).view_as(indices) % scores.shape[-1])
        return values, indices

    fake.stand_ins[aten.topk.default] = even_choice
    trainers.engines.passes.choose_mode = lambda model, *_, **__: (probed_mode(model.config), None)
    trainers.engines.train_state.TrainState.save = skip_saving


def probed_mode(config: Any) -> StepMode:
    """What the probe finds from real losses: rows are packed unless another kind of layer mixes them."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ()
    packed = set(kinds) <= PACKED_LAYER_TYPES and not hasattr(text, "index_topk")
    return StepMode(packed, chunked_logits=True, shared_prefixes=packed)


def skip_saving(_stepper: Any) -> Any:
    return Path


def write_model(skeleton: Any, source: Path, folder: Path) -> None:
    """A folder that transformers' loader reads as it would real files, a tensor at a time."""
    folder.mkdir()
    for file in source.glob("*.py"):
        shutil.copy(file, folder)
    vars(skeleton.config).pop("quantization_config", None)  # FP8 files are unpacked as they load.
    skeleton.config.save_pretrained(folder)
    (folder / SINGLE_FILE).touch()
    transformers.modeling_utils.safe_open = lambda *_, **__: _WeightFile(skeleton)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # A dispatch mode holds in one thread.


class _WeightFile:
    def __init__(self, skeleton: Any) -> None:
        tied = skeleton.all_tied_weights_keys
        self._shapes = {name: t for name, t in skeleton.state_dict().items() if name not in tied}

    def keys(self) -> list[str]:
        return list(self._shapes)

    def get_slice(self, name: str) -> "_Weight":
        return _Weight(self._shapes[name])

    def __exit__(self, *_: Any) -> None:
        pass


class _Weight:
    def __init__(self, like: torch.Tensor) -> None:
        self._shape = like.shape
        self._dtype = torch.bfloat16 if like.is_floating_point() else like.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return torch.empty(self._shape, dtype=self._dtype, device="cpu")[index]

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def get_dtype(self) -> str:
        return "BF16" if self._dtype.is_floating_point else "I64"


def write_adapter(model: Model, lora: LoraSpec, folder: Path) -> Path:
    """Its config; its tensors are made as they are read."""
    with torch.device("meta") as meta:
        adapter = Adapter(copy.deepcopy(model.skeleton), lora, 0, meta, torch.Tensor.detach)
    adapter.write_config(folder, model.spec)
    tensors = adapter.parameters | adapter.buffers
    trainers.generation.stored_adapter.StoredTensors = lambda _files: SimpleNamespace(
        shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
        read=lambda name: torch.empty_like(tensors[name], device="cpu"),
    )
    return folder


def write_rows(path: Path, lengths: list[int], vocabulary: int, *, prompts: bool = False) -> Path:
    """They share no prefix and, unless they are prompts, every token is scored: the costliest case."""
    records = [
        {
            "row": row,
            "file": 0,
            "line": row + 1,
            "input_ids": (row + np.arange(length)) % vocabulary,
            "labelled": ((np.arange(length) > 0) & (not prompts)).astype(np.uint8),
            "scored_length": 0 if prompts else length,
            "labelled_count": 0 if prompts else length - 1,
        }
        for row, length in enumerate(lengths)
    ]
    with pa.ipc.new_file(str(path), SCHEMA) as writer:
        writer.write_table(pa.Table.from_pylist(records, SCHEMA))
    return path
