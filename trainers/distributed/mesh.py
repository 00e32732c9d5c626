"""The axes along which a job's ranks divide its work."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Axis:
    """This rank's place among those that differ from it in one coordinate of the mesh."""

    rank: int
    size: int
    group: dist.ProcessGroup | None

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Axis":
        """From a `DeviceMesh`'s group, or from Megatron's."""
        return cls(group.rank(), group.size(), group)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def total(self, part: torch.Tensor) -> torch.Tensor:
        """The sum, for a loss that each rank computes alike. Each rank's gradient goes to its own part."""
        return part if self.size == 1 else self.sum(part.detach().clone()) + (part - part.detach())

    def exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """An all-to-all of that many rows with each rank. Their gradients take the way back."""
        return _AllToAll.apply(rows, sent, received, self.group)

    def transpose(self, by_rank: torch.Tensor) -> torch.Tensor:
        """An `exchange` of one row with each rank."""
        return self.exchange(by_rank, [1] * self.size, [1] * self.size)


ALONE = Axis(0, 1, None)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any
    ) -> torch.Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _AllToAll.apply(upstream, *ctx.way_back), None, None, None
