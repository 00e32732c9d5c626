"""The axes along which a job's ranks divide its work."""

from dataclasses import dataclass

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
