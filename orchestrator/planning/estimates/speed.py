"""Rough times, from the matmuls, the weights read and the bytes sent."""

import math
from dataclasses import dataclass, replace

from orchestrator.planning.estimates.traffic import RDMA_BYTES_PER_SECOND, matmul_flops, traffic_of
from orchestrator.planning.estimates.workload import Workload
from orchestrator.planning.hardware import FLOAT32, Hardware

SHARE_OF_PEAK = 0.35
PCIE_BYTES_PER_SECOND = 20e9
# The host's time to launch one pass through a layer, as a small model's step on an H200 shows it.
LAUNCH_SECONDS = 3e-3


@dataclass(frozen=True)
class Card:
    name: str
    flops: float
    """Its maker's figure, for dense matmuls in 16 bits."""
    memory_bytes_per_second: float
    link_bytes_per_second: float


# A plan knows a card only by its memory, so the usual one of each size stands for it.
CARDS_UP_TO_GIB = {
    16: Card("T4", 65e12, 320e9, PCIE_BYTES_PER_SECOND),
    32: Card("L4", 121e12, 300e9, PCIE_BYTES_PER_SECOND),
    40: Card("A100", 312e12, 1555e9, 200e9),
    48: Card("L40S", 362e12, 864e9, PCIE_BYTES_PER_SECOND),
    64: Card("A100", 312e12, 1555e9, 200e9),
    128: Card("H100", 989e12, 3350e9, 300e9),
    160: Card("H200", 989e12, 4800e9, 300e9),
    math.inf: Card("B200", 2250e12, 8000e9, 600e9),
}


@dataclass(frozen=True)
class Volume:
    """How much a run trains on."""

    steps: int
    row_tokens: int
    """Of the mean row."""
    measured: bool


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    hours: float
    gpu_hours: float


def card_of(hardware: Hardware) -> Card:
    return next(card for gib, card in CARDS_UP_TO_GIB.items() if (hardware.memory_gib or 80) <= gib)


def speed_of(work: Workload, hardware: Hardware, volume: Volume) -> Speed:
    """Of the steps alone, without loading, validation or the blind test."""
    length = min(volume.row_tokens, work.length)
    rows = work.rows * (work.length // length if work.micro_batch.tokens else 1)
    mean = replace(work, length=length, rows=min(rows, work.local_batch))
    seconds = step_seconds(mean, hardware)
    hours = volume.steps * seconds / 3600
    tokens = work.config.train.global_batch * volume.row_tokens
    return Speed(tokens / seconds, hours, hours * work.layout.world)


def step_seconds(work: Workload, hardware: Hardware) -> float:
    """Transfers are not taken to overlap with the work."""
    card, traffic = card_of(hardware), traffic_of(work)
    parallel, layout = work.config.parallel, work.layout
    # Each pass reads all the weights that a rank uses; quantized ones are written out first.
    weights = work.shape.parameters * work.itemsize / (layout.pp * max(layout.tp, layout.ep))
    passes = work.micro_batches * (2 + work.recomputed)
    busy = (matmul_flops(work) + _attention_flops(work)) / (card.flops * SHARE_OF_PEAK)
    read = passes * weights * (2 if work.packed_linears or work.packed_experts else 1)
    busy += read / card.memory_bytes_per_second
    busy = max(busy, passes * len(work.shape.layers) / layout.pp * LAUNCH_SECONDS)
    offloaded = 2 * work.micro_batches * weights * bool(parallel.offload_parameters)
    offloaded += 2 * FLOAT32 * work.trained_parameters * bool(parallel.offload_optimizer)
    return (
        busy / (1 - traffic.bubble)
        + sum(traffic.rank_bytes.values()) / card.link_bytes_per_second
        + sum(traffic.node_bytes.values()) / RDMA_BYTES_PER_SECOND
        + offloaded / layout.world / PCIE_BYTES_PER_SECOND
    )


def _attention_flops(work: Workload) -> float:
    """Two matmuls over half of the square in each forward pass, and five in the backward pass."""
    shape, text = work.shape, work.shape.text_config
    width = shape.heads * shape.head_dim(text)
    window = getattr(text, "sliding_window", None) or work.length
    reach = {"full_attention": work.length / 2, "linear_attention": 0}
    attended = sum(reach.get(layer.kind, min(window, work.length / 2)) for layer in shape.layers)
    matmuls = 7 + 2 * work.recomputed
    tokens = work.micro_batches * work.tokens
    return 2 * matmuls * width * attended * tokens / (work.layout.tp * work.layout.pp)
