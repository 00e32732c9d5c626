"""Everything that the estimates depend on, in one value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from orchestrator.config.deepspeed_json import passed_through
from orchestrator.config.schema import Config
from orchestrator.planning.estimates.weights import packed_expert_bytes, packed_linear_bytes
from orchestrator.planning.layout import Layout
from orchestrator.planning.shape import Layer, Matrix, ModelShape
from trainers.job import LARGE_LAYER, MicroBatchLimit

# In Megatron these are one matmul with the layer before them, and share its A factor.
SHARES_INPUT = (".k_proj", ".v_proj", ".up_proj")


@dataclass(frozen=True)
class Workload:
    config: Config
    shape: ModelShape
    layout: Layout
    node_size: int
    itemsize: int
    """Of the compute dtype."""
    length: int
    rows: int
    """Of that length, in one micro-batch."""
    recompute: bool
    on_gpu: bool = True
    kept_layers: int = 0
    """With `recompute`, so many of the last layers keep their activations all the same."""

    @property
    def recomputed(self) -> float:
        """The share of the layers."""
        return self.recompute * (1 - self.kept_layers / len(self.shape.layers))

    @property
    def megatron(self) -> bool:
        return self.config.parallel.engine == "megatron"

    @property
    def full(self) -> bool:
        return self.config.lora is None

    @property
    def shards(self) -> int:
        """The ranks that share one copy of the weights under ZeRO-3 and FSDP2."""
        parallel, world = self.config.parallel, self.layout.world
        if parallel.hybrid:
            return min(world, self.node_size)
        return world if parallel.engine == "fsdp" or parallel.zero == 3 else 1

    @property
    def divides_experts(self) -> bool:
        return self.layout.ep > 1

    @property
    def packed_experts(self) -> float | None:
        """The bytes of each of their weights, if they stay quantized."""
        return None if self._unpacks else packed_expert_bytes(self.config, self.shape)

    @property
    def packed_linears(self) -> float | None:
        return None if self._unpacks else packed_linear_bytes(self.config, self.shape)

    @property
    def _unpacks(self) -> bool:
        return self.megatron or self.config.parallel.zero == 3

    @property
    def gathers_one_by_one(self) -> bool:
        """Whether ZeRO-3 gathers each weight straight into place, and prefetches none."""
        zero = passed_through(self.config.parallel).get("zero_optimization", {})
        return bool(zero.get("stage3_allgather_sequential", self.shape.largest_layer > LARGE_LAYER))

    @property
    def sequences(self) -> int:
        """In one micro-batch. A pair's two are counted whole, though they share their prompt."""
        return self.rows * (1 + self.config.paired)

    @property
    def tokens(self) -> float:
        """In one micro-batch on one rank."""
        return self.sequences * self.length / self.layout.cp

    @property
    def local_batch(self) -> int:
        """The rows of a step that one replica takes."""
        return math.ceil(self.config.train.global_batch / self.layout.dense_dp)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.local_batch / self.rows)

    @property
    def micro_batch(self) -> MicroBatchLimit:
        """Where it is ours to choose, short rows may fill the room of the longest."""
        if self.config.train.micro_batch or self.layout.pp > 1:
            return MicroBatchLimit(sequences=self.sequences)
        return MicroBatchLimit(tokens=self.sequences * self.length)

    def stage(self, rank: int) -> tuple[list[Layer], str]:
        """A pipeline rank's layers, and all that it runs, in the layout's letters."""
        layers, held, letters, first = self.shape.layers, [], "", 0
        for index, chunk in enumerate(self.layout.stages):
            count = chunk.count("t")
            if index % self.layout.pp == rank:
                held += [*layers[first : first + count], *[layers[-1]] * chunk.count("m")]
                letters += chunk
            first += count
        return held, letters

    def adapter_parameters(self, matrices: Iterable[Matrix]) -> int:
        rank = self.config.lora.rank if self.config.lora else 0
        fused = SHARES_INPUT if self.megatron else ()
        return sum(
            m.adapter_parameters(rank, own_input=not m.name.endswith(fused)) for m in matrices
        )

    @cached_property
    def trained_parameters(self) -> int:
        if self.full:
            return self.shape.parameters
        return self.adapter_parameters(self.shape.matrices) + self.shape.saved_parameters

    @cached_property
    def trained_with_owners(self) -> int:
        """The trained parameters of experts that an expert group divides."""
        experts = [m for m in self.shape.matrices if m.routed and self.divides_experts]
        return sum(m.parameters for m in experts) if self.full else self.adapter_parameters(experts)
