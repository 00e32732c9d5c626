"""Supervised fine-tuning: cross-entropy, as the mean over labelled tokens."""

from collections.abc import Sequence

import torch

from trainers.batching.tokens import TokenFile
from trainers.objectives.base import Objective, Predictions


class CrossEntropy(Objective):
    metrics = ("loss", "token_accuracy")
    token_sum = True

    def sums(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        return {"loss": -predictions.log_probs.sum(), "token_accuracy": predictions.correct.sum()}

    def denominator(self, file: TokenFile, rows: Sequence[int]) -> int:
        return file.labelled_in(rows)


OBJECTIVE = CrossEntropy
