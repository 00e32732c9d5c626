"""What the loop asks of a model in training. engines/ and megatron/ each have a stepper."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from trainers.batching.tokens import TokenFile
from trainers.distributed.ranks import Ranks
from trainers.objectives.base import Objective
from trainers.schedule import Progress


@dataclass(frozen=True)
class Step:
    file: TokenFile
    rows: list[int]
    """The global batch."""
    denominator: float
    """Of the objective's sums."""
    lr: float
    seed: int
    """Of this step on this rank, for dropout."""

    @property
    def tokens(self) -> int:
        return int(self.file.lengths[self.file.sequences_in(self.rows)].sum())


@dataclass(frozen=True)
class StepResult:
    """Over all ranks."""

    sums: list[float]
    """The objective's."""
    grad_norm: float
    extra: dict[str, Any] = field(default_factory=dict)


class Stepper(Protocol):
    """One job's model, ready to train. Every method is a collective."""

    ranks: Ranks
    objective: Objective

    @property
    def progress(self) -> Progress:
        """The loop advances it, and it is saved and restored with the weights."""

    def step(self, step: Step) -> StepResult: ...

    def score(self, file: TokenFile, rows: range) -> torch.Tensor:
        """Over this data-parallel rank's share: the objective's sums, then the number of rows."""

    def save(self) -> Callable[[], Path]:
        """Gives the rest of the saving, which may run beside the next steps."""

    def restore(self, folder: Path) -> None: ...

    def close(self) -> None: ...
