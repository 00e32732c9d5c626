"""Context parallelism: each rank holds a stretch of the tokens, but attends with some of the heads.

Tensors are by row and token. The last stretches are padded, so that all are equally long.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from trainers.distributed.mesh import Axis


@dataclass(frozen=True)
class Stretches:
    axis: Axis
    tokens: int
    """Of a whole row."""

    @property
    def width(self) -> int:
        return -(-self.tokens // self.axis.size)

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        first = self.axis.rank * self.width
        return _padded(whole[:, first : first + self.width], self.width)

    def whole(self, own: torch.Tensor) -> torch.Tensor:
        return self._joined(self.axis.transpose(own.expand(self.axis.size, *own.shape)))

    def by_heads(self, own: torch.Tensor) -> torch.Tensor:
        """From this rank's tokens of all heads, to all tokens of its share. Heads are dimension 2."""
        if self.axis.size == 1:
            return own
        return self._joined(
            self.axis.transpose(own.unflatten(2, (self.axis.size, -1)).movedim(2, 0))
        )

    def by_tokens(self, share: torch.Tensor) -> torch.Tensor:
        """The inverse of `by_heads`."""
        if (size := self.axis.size) == 1:
            return share
        stretches = _padded(share, size * self.width).unflatten(1, (size, -1)).movedim(1, 0)
        return self.axis.transpose(stretches).movedim(0, 2).flatten(2, 3)

    def own_heads(self, weight: torch.Tensor) -> torch.Tensor:
        """Of a weight that goes by head."""
        return weight.chunk(self.axis.size)[self.axis.rank]

    def _joined(self, by_rank: torch.Tensor) -> torch.Tensor:
        return by_rank.movedim(0, 1).flatten(1, 2)[:, : self.tokens]


def _padded(tensor: torch.Tensor, width: int) -> torch.Tensor:
    return F.pad(tensor, (*(0, 0) * (tensor.ndim - 2), 0, width - tensor.shape[1]))
