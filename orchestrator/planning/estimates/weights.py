"""The bytes that a base's weights take, quantized or not."""

from collections.abc import Sequence

from orchestrator.config.schema import Config
from orchestrator.planning.hardware import FLOAT32
from orchestrator.planning.shape import Matrix, ModelShape
from trainers.job import UNPACKED_AT_ONCE

NF4_BYTES = 1 / 2
NF4_SCALE_BYTES = 1 / 64  # One byte for each block of 64. A linear layer's are on every rank.


def packed_sizes(packed: float | None, matrices: Sequence[Matrix]) -> list[int]:
    """The parameters of each linear layer that stays quantized."""
    return [m.parameters for m in matrices if m.copies == 1] if packed else []


def packed_linear_bytes(config: Config, shape: ModelShape) -> float | None:
    """For each weight of the linear layers, if they can stay quantized. Without NF4's scales."""
    if config.lora is None:
        return None
    return NF4_BYTES if config.model.quantize else shape.stored_linear_bytes


def nf4_scale_bytes(config: Config, matrices: Sequence[Matrix]) -> float:
    return sum(packed_sizes(bool(config.model.quantize), matrices)) * NF4_SCALE_BYTES


def fused_parameters(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.parameters for matrix in matrices if matrix.copies > 1)


def packed_expert_bytes(config: Config, shape: ModelShape) -> float | None:
    """For each weight of the fused experts, if they can stay quantized."""
    if config.lora is None or not shape.standard_experts:
        return None
    nf4 = config.model.quantize and config.model.quantize_experts
    return NF4_BYTES + NF4_SCALE_BYTES if nf4 else shape.stored_expert_bytes


def saved_bytes(packed: float | None, matrices: Sequence[Matrix], itemsize: int) -> float:
    """What quantized linear layers take less than whole ones."""
    return sum(packed_sizes(packed, matrices)) * (itemsize - (packed or 0))


def linear_unpacking_bytes(
    config: Config, packed: float | None, matrices: Sequence[Matrix], itemsize: int
) -> float:
    """For the largest, while it is used. bitsandbytes needs no room beside its result."""
    beside = 0 if config.model.quantize else 1.5 * FLOAT32
    return max(packed_sizes(packed, matrices), default=0) * (itemsize + beside)


def unpacking_bytes(config: Config, parameters: float, itemsize: int) -> float:
    """For one quantized weight of experts, while it is used."""
    at_once = min(parameters, UNPACKED_AT_ONCE)
    return parameters * itemsize + at_once * (
        itemsize + 1 if config.model.quantize else 1.5 * FLOAT32
    )
