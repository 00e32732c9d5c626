"""The mean of an adapter's recent weights, by which a sweep's rung judges it.

At a high learning rate the weights jump about, and their loss hides how good the run will be once the
rate has decayed. Their mean does not jump.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file

Tensors = dict[str, torch.Tensor]
COUNT = "count"


class WeightAverage:
    """It is held in host memory, and goes into each checkpoint so that a restart does not change it."""

    def __init__(
        self,
        steps: tuple[int, ...],
        read: Callable[[], Iterable[tuple[str, torch.Tensor]]],
        write: Callable[[Mapping[str, torch.Tensor]], None],
    ) -> None:
        self._steps, self._read, self._write = steps, read, write
        self._file = Path("average", f"{steps[-1]}.safetensors")
        self._sums: Tensors = {}

    def note_step(self, step: int) -> None:
        if step in self._steps:
            # New tensors, as a checkpoint may still be writing the old ones.
            own = {name: weight.cpu() for name, weight in self._read()} | {COUNT: torch.ones(())}
            self._sums = {
                name: (x + self._sums.get(name, 0)).contiguous() for name, x in own.items()
            }

    def adopt(self) -> None:
        """Puts it in place of the weights. The job cannot train on afterwards."""
        if self._sums:
            self._write({name: total / self._sums[COUNT] for name, total in self._sums.items()})

    def files(self, checkpoint: Path) -> dict[Path, Tensors]:
        return {checkpoint / self._file: self._sums} if self._sums else {}

    def restore(self, checkpoint: Path) -> None:
        if (file := checkpoint / self._file).exists():
            self._sums = load_file(file)
