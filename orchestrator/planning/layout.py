"""Which ranks form which groups. The same ranks are seen in two ways:

    world = TP x CP x dense DP x PP            for attention and dense layers
    world = expert TP x EP x expert DP x PP    for experts

In each, the first factor varies fastest with the rank. FSDP2 has only CP, EP and DP, and the other
engines are all DP.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    world: int
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    stages: tuple[str, ...] = ()
    """Each chunk's layers, written out: `Ett`, `ttL`. Chunk i runs on pipeline rank i mod pp."""

    @property
    def dense_dp(self) -> int:
        return self.world // (self.tp * self.cp * self.pp)

    @property
    def expert_dp(self) -> int:
        return self.world // (self.etp * self.ep * self.pp)

    @property
    def interleave(self) -> int:
        return max(1, len(self.stages) // self.pp)

    @property
    def replica(self) -> int:
        """The fewest ranks that hold the whole model in both views."""
        return self.pp * math.lcm(self.tp * self.cp, self.etp * self.ep)

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // stride % size for axis, (stride, size) in self._axes().items()}

    def groups(self, axis: str) -> list[list[int]]:
        stride, size = self._axes()[axis]
        firsts = (rank for rank in range(self.world) if rank // stride % size == 0)
        return [list(range(first, first + stride * size, stride)) for first in firsts]

    def block(self, node_size: int) -> int:
        """How many neighbouring ranks must share a node: a TP group, and EP and CP groups if they fit."""
        tensor = math.lcm(self.tp, self.etp)
        experts = math.lcm(tensor, self.etp * self.ep)
        rows = math.lcm(experts, self.tp * self.cp)
        return next((size for size in (rows, experts) if size <= node_size), tensor)

    def nodes(self, node_size: int) -> list[int]:
        """Each rank's node, where every node takes as many whole blocks as it can."""
        block = self.block(node_size)
        used = max(block, node_size - node_size % block)
        return [rank // used for rank in range(self.world)]

    def _axes(self) -> dict[str, tuple[int, int]]:
        """The distance between a group's ranks, and their number."""
        return {
            "tp": (1, self.tp),
            "cp": (self.tp, self.cp),
            "dp": (self.tp * self.cp, self.dense_dp),
            "pp": (self.world // self.pp, self.pp),
            "etp": (1, self.etp),
            "ep": (self.etp, self.ep),
            "expert_dp": (self.etp * self.ep, self.expert_dp),
        }
