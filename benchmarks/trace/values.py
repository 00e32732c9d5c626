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
import trainers.modeling.loading
import trainers.modeling.quantized_experts
from benchmarks.trace.tensors import FakeTensors, aten
from orchestrator.models.model import Model
from orchestrator.planning.shape import stored_expert_bytes
from trainers.batching.tokens import SCHEMA
from trainers.job import LoraSpec
from trainers.modeling.adapter import Adapter
from trainers.modeling.forward import StepMode
from trainers.modeling.routing import expert_count
from trainers.storage.model_files import SINGLE_FILE

PACKED_LAYER_TYPES = {"full_attention", "sliding_attention"}
DELTA_NETS = ("qwen3_5_text", "qwen3_5_moe_text")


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
    shared = set(kinds) <= PACKED_LAYER_TYPES and not hasattr(text, "index_topk")
    return StepMode(shared or text.model_type in DELTA_NETS, True, shared_prefixes=shared)


def skip_saving(_stepper: Any) -> Any:
    return Path


def write_model(skeleton: Any, source: Path, folder: Path) -> None:
    """A folder that transformers' loader reads as it would real files, a tensor at a time."""
    folder.mkdir()
    for file in source.glob("*.py"):
        shutil.copy(file, folder)
    skeleton.config.save_pretrained(folder)
    trainers.modeling.loading.StoredTensors = lambda *_, **__: None
    trainers.modeling.quantized_experts.ExpertFiles = lambda *_: _ExpertFiles(skeleton)
    (folder / SINGLE_FILE).touch()
    transformers.modeling_utils.safe_open = lambda *_, **__: _WeightFile(skeleton)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # A dispatch mode holds in one thread.


class _WeightFile:
    def __init__(self, skeleton: Any) -> None:
        tied, self._experts = skeleton.all_tied_weights_keys, expert_count(skeleton.config)
        self._shapes = {name: t for name, t in skeleton.state_dict().items() if name not in tied}

    def keys(self) -> list[str]:
        return list(self._shapes)

    def get_slice(self, name: str) -> "_Weight":
        return _Weight(self._shapes[name], self._experts)

    def __exit__(self, *_: Any) -> None:
        pass


class _ExpertFiles:
    """In FP8 with blocks of 128 by 128, or in FP4 with blocks of 32, if the config says so."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton, self._bytes = skeleton, stored_expert_bytes(skeleton.config)

    def read(self, key: str, expert: int) -> torch.Tensor:
        return _Weight(self._skeleton.get_parameter(key)[expert])[...]

    def read_quantized(self, key: str, _expert: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not self._bytes:
            return None
        _, rows, columns = self._skeleton.get_parameter(key).shape
        if self._bytes < 1:
            values = torch.empty(rows, columns // 2, dtype=torch.int8)
            return values, torch.empty(rows, columns // 32, dtype=torch.uint8)
        values = torch.empty(rows, columns, dtype=torch.float8_e4m3fn)
        return values, torch.empty(rows // 128, columns // 128)

    def quantized_weights(self, _key: str, _expert: int) -> list[Any]:
        return []

    def is_transposed(self, _key: str) -> bool:
        return False

    def holds(self, _key: str, _experts: int) -> bool:
        return True

    def release(self) -> None:
        pass


class _Weight:
    def __init__(self, like: torch.Tensor, experts: int = 0) -> None:
        self._shape, self._experts = like.shape, experts
        self._dtype = torch.bfloat16 if like.is_floating_point() else like.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        if self._experts and not self._dtype.is_floating_point:  # DeepSeek V4's experts by token
            return (
                torch.arange(self._shape.numel(), device="cpu").view(self._shape)[index]
                % self._experts
            )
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
