"""Scores the validation rows: all of them for a validation, or a sample for a sweep's rung."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainers.batching.order import validation_order
from trainers.batching.tokens import TokenFile
from trainers.events import RowLosses
from trainers.job import TrainJob
from trainers.out_of_memory import explained
from trainers.stepper import Stepper, Tally

WINDOW = 4096
"""Rows are balanced over the ranks this many at a time."""


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, Any]
    """Its line of metrics.jsonl."""
    row_losses: RowLosses | None = None


class Validator:
    def __init__(self, job: TrainJob, stepper: Stepper) -> None:
        self._job, self._stepper, self._file = job, stepper, TokenFile(job.validation_tokens)

    def validate(self, members: Sequence[int], step: int) -> list[Validation]:
        started, objective = time.perf_counter(), self._stepper.objective
        everything, by_row = range(self._file.rows), self._job.tells_row_losses
        tally = self._score(members, everything, by_row=by_row)
        denominator, found = objective.denominator(self._file, everything), []
        row_losses = self._row_losses(tally, step, everything) if by_row else [None] * len(members)
        for sums, (rows,), own in zip(
            tally.sums.tolist(), tally.rows.tolist(), row_losses, strict=True
        ):
            means = {
                f"val_{name}": mean for name, mean in objective.means(sums, denominator).items()
            }
            costs = {"val_samples": int(rows), "val_seconds": time.perf_counter() - started}
            found.append(Validation({"step": step} | means | costs, own))
        return found

    def sample(self, members: Sequence[int], step: int, places: range) -> list[RowLosses]:
        """Of the rows at these places of the validation order."""
        rows = validation_order(self._file.rows)[places].tolist()
        return self._row_losses(self._score(members, rows, by_row=True), step, places)

    def _row_losses(self, tally: Tally, step: int, places: range) -> list[RowLosses]:
        rows = validation_order(self._file.rows)[places].tolist()
        weights = [self._stepper.objective.denominator(self._file, [row]) for row in rows]
        lines = tally.row_losses[:, rows].tolist()
        return [RowLosses(step, places.start, losses, weights) for losses in lines]

    @torch.no_grad()
    def _score(self, members: Sequence[int], rows: Sequence[int], *, by_row: bool) -> Tally:
        stepper, ranks = self._stepper, self._stepper.ranks
        tally = Tally(stepper.objective, len(members), self._file.rows * by_row, ranks.device)
        with explained(self._job, ranks.device, "validating"):
            for first in range(0, len(rows), WINDOW):
                stepper.score(members, self._file, rows[first : first + WINDOW], tally)
        ranks.sum_over_batch(tally.totals)
        return tally
