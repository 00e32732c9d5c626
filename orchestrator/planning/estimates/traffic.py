"""What each kind of group sends in a step, and whether the network will hold the step up."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from orchestrator.planning.estimates.weights import fused_parameters, saved_bytes
from orchestrator.planning.estimates.workload import Workload
from orchestrator.planning.hardware import FLOAT32

# Round figures for current hardware.
FLOPS = 100e12
RDMA_BYTES_PER_SECOND, TCP_BYTES_PER_SECOND = 40e9, 5e9
RDMA_MATTERS_FROM = 0.25
"""The time that TCP would take, as a share of the time spent computing."""
Sent = dict[str, tuple[float, list[list[int]]]]
"""By axis: the bytes that one rank sends, and the groups."""


@dataclass(frozen=True)
class Traffic:
    """For a step of full-length rows."""

    rank_bytes: dict[str, float]
    """That one rank sends, by axis."""
    node_bytes: dict[str, float]
    """That leave the busiest node, for the axes whose groups span nodes."""
    compute_seconds: float
    bubble: float
    """The share of a step in which a pipeline stage waits."""

    @property
    def rdma_matters(self) -> bool:
        over_tcp = sum(self.node_bytes.values()) / TCP_BYTES_PER_SECOND
        return over_tcp > RDMA_MATTERS_FROM * self.compute_seconds


def traffic_of(work: Workload) -> Traffic:
    layout, nodes = work.layout, work.layout.nodes(work.node_size)
    rank_bytes: dict[str, float] = {}
    node_bytes: dict[str, float] = {}
    sent_by_axis = _megatron(work) if work.megatron else _data_parallel(work)
    for axis, (sent, groups) in sent_by_axis.items():
        name = {"expert_dp": "dp", "replicas": "dp", "etp": "tp"}.get(axis, axis)
        if len(groups[0]) == 1 or not sent:
            continue
        rank_bytes[name] = rank_bytes.get(name, 0) + sent
        leaving: dict[int, float] = defaultdict(float)
        for group in groups:
            members = Counter(nodes[rank] for rank in group)
            for node, count in members.items():
                # In an all-to-all every rank sends to every other; a ring or a pipeline leaves once.
                away = len(group) - count
                leaving[node] += count * away / (len(group) - 1) if axis == "ep" else bool(away)
        if busiest := max(leaving.values()):
            node_bytes[name] = node_bytes.get(name, 0) + busiest * sent

    bubble = (layout.pp - 1) / (layout.interleave * work.micro_batches + layout.pp - 1)
    return Traffic(rank_bytes, node_bytes, matmul_flops(work) / FLOPS, bubble)


def matmul_flops(work: Workload) -> float:
    """Of one rank in a step, with the weights."""
    passes, layout = 2 + work.full + work.recomputed, work.layout
    tokens = work.local_batch * work.length * (1 + work.config.paired)
    return 2 * passes * work.shape.active_parameters * tokens / (layout.tp * layout.pp * layout.cp)


def _ring(count: int) -> float:
    return (count - 1) / count


def _data_parallel(work: Workload) -> Sent:
    shape, size, zero = work.shape, work.itemsize, work.config.parallel.zero
    layout, shards, routed = work.layout, work.shards, work.trained_with_owners * FLOAT32
    world, gradients = layout.world, work.trained_parameters * FLOAT32 - routed
    fused = fused_parameters(shape.matrices)
    weights = (shape.parameters - fused) * size - saved_bytes(
        work.packed_linears, shape.matrices, size
    )
    weights += 0 if work.divides_experts else fused * (work.packed_experts or size)
    sent = 2 * work.micro_batches * weights * _ring(shards)
    exchanged: float = 2 * gradients
    if zero == 2:  # It reduces after every micro-batch, as ZeRO-3 does.
        exchanged *= work.micro_batches
    elif shards > 1 and (work.full or zero == 3):
        sent += work.micro_batches * gradients * _ring(shards)
        exchanged = exchanged / shards * (shards < world)
    everyone = list(range(world))
    groups = [everyone[first : first + shards] for first in range(0, world, shards)]
    mixed = (m.inputs if m.is_output else m.outputs for m in shape.matrices if m.attention)
    visits = 2 * shape.hidden * shape.top_k * sum(bool(layer.experts) for layer in shape.layers)
    crossings = (2 + work.recomputed) * work.micro_batches * work.tokens * size
    return {
        "dp": (sent, groups),
        "replicas": (exchanged * _ring(world), [everyone]),
        "cp": (crossings * sum(mixed) * _ring(layout.cp), layout.groups("cp")),
        "ep": (crossings * visits * _ring(layout.ep), layout.groups("ep")),
        "expert_dp": (2 * routed / layout.ep * _ring(layout.expert_dp), layout.groups("expert_dp")),
    }


def _megatron(work: Workload) -> Sent:
    shape, layout, size = work.shape, work.layout, work.itemsize
    tokens, passes = work.micro_batches * work.tokens, 2 + work.recomputed
    crossings = 2 * passes * tokens * size * shape.hidden / layout.pp
    expert_layers = sum(bool(layer.experts) for layer in shape.layers)
    dispatched = crossings * expert_layers * shape.top_k / layout.tp
    cached = sum(m.outputs for m in shape.matrices if m.name.endswith(("k_proj", "v_proj")))
    states = tokens * size * shape.residual_width / layout.tp
    experts = (matrix for matrix in shape.matrices if matrix.routed)
    routed = shape.expert_parameters if work.full else work.adapter_parameters(experts)
    reduced = (FLOAT32 + size) / layout.pp  # Gradients are scattered, and weights gathered.
    sent_by_axis = {
        "tp": 2 * crossings * len(shape.layers) * _ring(layout.tp),
        "etp": dispatched * (layout.etp - 1),
        "cp": passes * tokens * size * cached * (layout.cp - 1) / (layout.tp * layout.pp),
        "ep": dispatched * _ring(layout.ep),
        "pp": states * layout.interleave * min(2, layout.pp - 1),
        "dp": (work.trained_parameters - routed) / layout.tp * reduced * _ring(layout.dense_dp),
        "expert_dp": routed / (layout.ep * layout.etp) * reduced * _ring(layout.expert_dp),
    }
    return {axis: (sent, layout.groups(axis)) for axis, sent in sent_by_axis.items()}
