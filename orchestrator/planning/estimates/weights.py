"""The bytes that a base's weights take, quantized or not."""

from collections.abc import Sequence

from orchestrator.config.schema import Config
from orchestrator.planning.hardware import FLOAT32
from orchestrator.planning.shape import Matrix, ModelShape
from trainers.job import UNPACKED_AT_ONCE

NF4_BYTES = 1 / 2
NF4_SCALE_BYTES = 1 / 64  # One byte for each block of 64. A linear layer's are on every rank.


def nf4_sizes(config: Config, matrices: Sequence[Matrix]) -> list[int]:
    """The parameters of each linear layer that is held in NF4."""
    return [m.parameters for m in matrices if m.copies == 1] if config.model.quantize else []


def fused_parameters(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.parameters for matrix in matrices if matrix.copies > 1)


def packed_expert_bytes(config: Config, shape: ModelShape) -> float | None:
    """For each weight of the fused experts, if they can stay quantized."""
    if config.lora is None or not shape.standard_experts:
        return None
    nf4 = config.model.quantize and config.model.quantize_experts
    return NF4_BYTES + NF4_SCALE_BYTES if nf4 else shape.stored_expert_bytes


def weight_bytes(parameters: float, in_nf4: float, itemsize: int) -> float:
    """Without NF4's scales."""
    return (parameters - in_nf4) * itemsize + in_nf4 * NF4_BYTES


def unpacking_bytes(config: Config, parameters: float, itemsize: int) -> float:
    """For one quantized weight of experts, while it is used."""
    at_once = min(parameters, UNPACKED_AT_ONCE)
    return parameters * itemsize + at_once * (
        itemsize + 1 if config.model.quantize else 1.5 * FLOAT32
    )
