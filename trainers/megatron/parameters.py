"""Gives each trained parameter a name, and first values, that are the same under every layout."""

import hashlib
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.extensions.transformer_engine import TELinear
from megatron.core.tensor_parallel import ColumnParallelLinear, VocabParallelEmbedding

GROUPED_WEIGHT = re.compile(r"(\.experts\..*\.(?:weight|bias))(\d+)$")


@dataclass(frozen=True)
class Trained:
    name: str
    """With the layer's and the expert's index in the whole model."""
    parameter: torch.nn.Parameter
    pieces: int
    """Tensor parallelism cuts it into this many, of which this rank holds `piece`."""
    piece: int

    @property
    def _axis(self) -> int:
        return 1 if ".lora_A." in self.name else 0

    @property
    def _halves(self) -> int:
        """A gated MLP's rank holds its rows of the gate, then its rows of the up projection."""
        return 2 if ".linear_fc1.lora_B." in self.name else 1

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's piece of a LoRA factor."""
        halves = whole.chunk(self._halves)
        return torch.cat([half.chunk(self.pieces, self._axis)[self.piece] for half in halves])

    def join(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        halves = zip(*(piece.chunk(self._halves) for piece in pieces), strict=True)
        return torch.cat([torch.cat(half, self._axis) for half in halves])


def prepare_parameters(chunks: list[Any], seed: int) -> list[Trained]:
    """Call it once LoRA is attached and before the optimizer is made."""
    trained = []
    for chunk in chunks:
        layers = {
            f"{name}.": f"{name.rpartition('.')[0]}.{module.layer_number - 1}."
            for name, module in chunk.named_modules()
            if re.search(r"decoder\.layers\.\d+$", name)
        }
        for name, parameter in chunk.named_parameters():
            if ".router." in name:
                parameter.requires_grad_(False)
            if parameter.requires_grad:
                owner = chunk.get_submodule(name.rpartition(".")[0])
                trained.append(
                    _describe(_global_name(name, layers, chunk.config), parameter, owner)
                )
    for entry in trained:
        if ".lora_A." in entry.name:
            _draw(entry, seed)
    return trained


def _global_name(name: str, layers: dict[str, str], config: Any) -> str:
    local = next((prefix for prefix in layers if name.startswith(prefix)), "")
    name = layers.get(local, "") + name.removeprefix(local)
    first_expert = mpu.get_expert_model_parallel_rank() * (
        (config.num_moe_experts or 0) // config.expert_model_parallel_size
    )
    return GROUPED_WEIGHT.sub(lambda match: f"{match[1]}{first_expert + int(match[2])}", name)


def _describe(name: str, parameter: Any, owner: Any) -> Trained:
    # The gradient norm counts a parameter on every tensor-parallel rank if it bears this flag, and
    # otherwise on the first alone. megatron-core 0.16 leaves it on factors that each rank holds whole.
    if ".experts." in name:
        if not parameter.allreduce:
            parameter.tensor_model_parallel = True
        pieces = mpu.get_expert_tensor_parallel_world_size()
        return Trained(name, parameter, pieces, mpu.get_expert_tensor_parallel_rank())
    if type(owner) is TELinear:
        parameter.tensor_model_parallel = False
    elif isinstance(owner, ColumnParallelLinear | VocabParallelEmbedding):
        parameter.tensor_model_parallel = True  # They set it only when they draw their own weights.
    # A whole weight is stored for each rank, cut or not, so that no unknown layer can be mixed up.
    if getattr(parameter, "tensor_model_parallel", False) or ".lora_" not in name:
        pieces = mpu.get_tensor_model_parallel_world_size()
        return Trained(name, parameter, pieces, mpu.get_tensor_model_parallel_rank())
    return Trained(name, parameter, 1, 0)


def _draw(entry: Trained, seed: int) -> None:
    """From PEFT's distribution, over the whole input width."""
    digest = hashlib.sha256(f"{seed} {entry.name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    rank, width = entry.parameter.shape[0], entry.parameter.shape[1] * entry.pieces
    bound = 1 / math.sqrt(width)
    whole = torch.empty(rank, width).uniform_(-bound, bound, generator=generator)
    entry.parameter.data.copy_(entry.cut(whole))
