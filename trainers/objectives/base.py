"""An objective turns log-probabilities into a loss and metrics, for training and validation alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from trainers.batching.batches import MicroBatch
from trainers.batching.tokens import TokenFile
from trainers.job import ObjectiveSpec


@dataclass(frozen=True)
class Predictions:
    """What the model makes of a micro-batch's labelled tokens, one sequence after another.

    The tokens' ids are `micro_batch.batch.targets`.
    """

    micro_batch: MicroBatch
    log_probs: torch.Tensor
    """Of each token, in float32. Gradients flow through them."""
    correct: torch.Tensor
    """For each token, whether the model found it the likeliest."""

    def by_sequence(self) -> torch.Tensor:
        """Each sequence's summed log-probability, in float64. A row's are in the file's order."""
        micro = self.micro_batch
        sequences = self.log_probs.double().split(
            micro.file.labelled_counts[micro.indices].tolist()
        )
        return torch.stack([tokens.sum() for tokens in sequences])

    def parts(self) -> Iterator[tuple[int, "Predictions"]]:
        """The number of each row, with its own predictions. A divided row may come several times."""
        micro, end = self.micro_batch, 0
        for row, sequences in groupby(micro.indices, micro.file.row_of.__getitem__):
            indices = list(sequences)
            own = slice(end, end := end + int(micro.file.labelled_counts[indices].sum()))
            part = replace(micro, indices=indices)
            yield row, Predictions(part, self.log_probs[..., own], self.correct[..., own])


class Objective(ABC):
    """Its sums are added over micro-batches and ranks before they are divided, so neither matters."""

    metrics: tuple[str, ...] = ("loss",)
    """Their names in metrics.jsonl, the loss first. Validation's get the prefix `val_`."""
    token_sum: bool = False
    """Whether the loss is a sum of one term for each token, weighted or not. A row may then be spread
    over several micro-batches. Otherwise rows come whole."""
    needs_reference: bool = False
    reference: Mapping[Path, np.ndarray]
    """If it needs one: for each token file, its sequences' log-probabilities before training."""

    @abstractmethod
    def sums(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        """Each of `metrics`, summed over the micro-batch."""

    @abstractmethod
    def denominator(self, file: TokenFile, rows: Sequence[int]) -> float:
        """What the sums over these rows are divided by."""

    def evaluate(self, predictions: Predictions) -> torch.Tensor:
        """The sums in the order of `metrics`. A filler's are zeros that backward can start from.

        Predictions with a line for each of several adapters give a line of sums for each.
        """
        micro = predictions.micro_batch
        if predictions.log_probs.ndim > 1:
            each = torch.vmap(lambda *own: self.evaluate(Predictions(micro, *own)))
            return each(predictions.log_probs, predictions.correct)
        if micro.batch.filler:
            return (0 * predictions.log_probs.sum()).expand(len(self.metrics))
        sums = self.sums(predictions)
        others = [sums[name].detach().float() for name in self.metrics[1:]]
        return torch.stack([sums["loss"], *others])

    def row_loss(self, sums: torch.Tensor) -> torch.Tensor:
        """From one row's sums, what a sweep compares its trials by."""
        return sums[..., 0]

    def means(self, sums: Sequence[float], denominator: float) -> dict[str, float]:
        return {name: total / denominator for name, total in zip(self.metrics, sums, strict=True)}


def create_objective(spec: ObjectiveSpec) -> Objective:
    objective: Objective = import_module(f"{__package__}.{spec.name}").OBJECTIVE(**spec.options)
    return objective
