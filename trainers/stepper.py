"""What the loop asks of a model in training. engines/ and megatron/ each have a stepper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from trainers.batching.tokens import TokenFile
from trainers.checkpoints.average import WeightAverage
from trainers.distributed.ranks import Ranks
from trainers.objectives.base import Objective, Predictions
from trainers.schedule import Progress


@dataclass(frozen=True)
class Step:
    file: TokenFile
    rows: list[int]
    """The global batch."""
    denominator: float
    """Of the objective's sums."""
    rates: dict[int, float]
    """The learning rate of each member that takes the step, by its number."""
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


class Tally:
    """Adds up what some members make of a file's rows, over this rank's micro-batches."""

    def __init__(self, objective: Objective, members: int, rows: int, device: torch.device) -> None:
        """With `rows`, the file's number of them, it also keeps each row's loss."""
        self._objective, metrics = objective, len(objective.metrics)
        self.totals = torch.zeros(members, metrics + 1 + rows, dtype=torch.float64, device=device)
        """All three parts below, to be summed over the ranks at once."""
        self.sums, self.rows, self.row_losses = self.totals.tensor_split([metrics, metrics + 1], 1)

    def add(self, predictions: Predictions) -> torch.Tensor:
        """Gives the objective's sums."""
        sums = self._objective.evaluate(predictions)
        if not predictions.micro_batch.batch.filler:
            self.sums += sums.detach()
            self.rows += predictions.micro_batch.rows
        for row, part in predictions.parts() if self.row_losses.numel() else ():
            self.row_losses[:, row] += self._objective.row_loss(self._objective.evaluate(part))
        return sums


class Trained(Protocol):
    """What one job trains."""

    progress: Progress
    """The loop advances it, and it is saved and restored with the weights."""
    average: WeightAverage | None

    def save(self) -> Callable[[], Path]:
        """Gives the rest of the saving, which may run beside the next steps."""

    def restore(self, folder: Path) -> None:
        """From a checkpoint, before any step."""


class Stepper(Protocol):
    """A model that is ready to train one job, or the members of a shared one.

    Each has the weights that training starts from, until it is restored. Every method is a collective.
    """

    ranks: Ranks
    objective: Objective

    @property
    def members(self) -> Sequence[Trained]: ...

    def step(self, step: Step) -> list[StepResult]:
        """In the order of `step.rates`."""

    def score(
        self, members: Sequence[int], file: TokenFile, rows: Sequence[int], tally: Tally
    ) -> None:
        """Adds this data-parallel rank's share to the tally, on one rank of each pipeline."""

    def close(self) -> None: ...
