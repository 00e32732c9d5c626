"""A config's plan: its layout, micro-batch and recompute, with the memory and traffic that follow."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.planning.estimates.memory import Memory, stage_memories
from orchestrator.planning.estimates.traffic import Traffic, traffic_of
from orchestrator.planning.estimates.workload import Workload
from orchestrator.planning.generation.plan import GenerationPlan, plan_generation
from orchestrator.planning.hardware import ESTIMATE_ERROR, Footprint, Hardware, in_gib
from orchestrator.planning.layout_rules import layout_of
from orchestrator.planning.megatron.pipeline import format_stages
from orchestrator.planning.shape import ModelShape

# More tokens than this at once make a step no faster.
ENOUGH_TOKENS_ON_GPU, ENOUGH_TOKENS_ON_CPU = 8192, 2048
# What is chosen for speed alone must leave this much room for the estimate's error.
COMFORTABLE_SHARE = 0.85
MICRO_BATCHES_PER_STAGE = 4
AXES = ("tp", "cp", "pp", "ep", "dp")


@dataclass(frozen=True)
class Plan(Footprint):
    work: Workload
    hardware: Hardware

    @cached_property
    def memories(self) -> list[Memory]:
        return stage_memories(self.work)

    @cached_property
    def traffic(self) -> Traffic:
        return traffic_of(self.work)

    @property
    def peak_bytes(self) -> float:
        return max(memory.total for memory in self.memories)

    @property
    def tight(self) -> bool:
        return (self.fullness or 0) > 1 - ESTIMATE_ERROR

    @cached_property
    def blind_test(self) -> GenerationPlan:
        """For prompts as long as the rows."""
        return plan_generation(self.work.config, self.work.shape, self.hardware, self.work.length)

    def summary(self) -> dict[str, Any]:
        work, layout = self.work, self.work.layout
        nodes = layout.nodes(work.node_size)
        crossing = [axis for axis in AXES if axis in self.traffic.node_bytes]
        return {
            "engine": work.config.parallel.engine,
            "world_size": layout.world,
            "dense_dp": layout.dense_dp,
            "expert_dp": layout.expert_dp,
            "memory_gib": in_gib(self.peak_bytes),
            "fits": self.fits,
            "cross_node": crossing,
            "nodes": nodes[-1] + 1,
            "layout": format_stages(layout.stages) or None,
            "max_length": work.length,
            "micro_batch": work.rows,
            "accumulation": work.micro_batches,
            "recompute": work.recompute,
            "kept_layers": work.kept_layers,
            "stages": [memory.summary() for memory in self.memories],
            "host_memory_gib": in_gib(max(m.host for m in self.memories) * nodes.count(0)),
            "blind_test_memory_gib": in_gib(self.blind_test.peak_bytes),
            "pipeline_bubble": self.traffic.bubble,
            "cross_node_bytes": {axis: round(self.traffic.node_bytes[axis]) for axis in crossing},
            "rdma_matters": self.traffic.rdma_matters,
        }


def enough_tokens(hardware: Hardware) -> int:
    return ENOUGH_TOKENS_ON_GPU if hardware.on_gpu else ENOUGH_TOKENS_ON_CPU


def make_plan(config: Config, shape: ModelShape, hardware: Hardware, length: int) -> Plan:
    """Refuses an illegal layout. Where the config leaves them open, it chooses the largest useful
    micro-batch that fits, and recomputes only if one row does not fit without: in as few layers as
    the memory then allows."""
    train, layout = config.train, layout_of(config, shape)
    itemsize = hardware.itemsize(config.model.dtype)
    if not hardware.on_gpu:  # These kernels run on GPUs alone, wherever they are installed.
        shape = replace(shape, fused_delta_rule=False, fused_convolution=False, fused_scan=False)
    rows = train.micro_batch or 1
    work = Workload(
        config, shape, layout, hardware.per_node, itemsize, length, rows, False, hardware.on_gpu
    )

    def comfortable(work: Workload) -> bool:
        fullness = Plan(work, hardware).fullness
        return fullness is not None and fullness <= COMFORTABLE_SHARE

    recompute = not comfortable(work) if train.recompute is None else train.recompute
    work = replace(work, recompute=recompute)
    if train.micro_batch is None:
        fewest_passes = MICRO_BATCHES_PER_STAGE * layout.pp if layout.pp > 1 else 1
        most = min(enough_tokens(hardware) * layout.cp // length, work.local_batch // fewest_passes)
        sizes = [n for n in range(most, 1, -1) if not (work.megatron and work.local_batch % n)]
        work = next(filter(comfortable, (replace(work, rows=n) for n in sizes)), work)
    if recompute and train.recompute is None and not work.megatron:
        counts = range(1, len(shape.layers))
        kept = bisect_left(
            counts, True, key=lambda n: not comfortable(replace(work, kept_layers=n))
        )
        work = replace(work, kept_layers=kept)
    return Plan(work, hardware)
