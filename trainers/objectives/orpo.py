"""Odds ratio preference optimization (Hong et al., 2024). It needs no reference model."""

import torch
import torch.nn.functional as F

from trainers.batching.batches import put_on
from trainers.objectives.base import Predictions
from trainers.objectives.pairs import PairObjective

# A certain answer's odds would be infinite.
NEARLY_CERTAIN = -1e-7


class Orpo(PairObjective):
    def rewards_and_losses(self, predictions: Predictions) -> tuple[torch.Tensor, torch.Tensor]:
        sums, micro = predictions.by_sequence(), predictions.micro_batch
        means = (sums / put_on(sums.device, micro.file.labelled_counts[micro.indices])).view(-1, 2)
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=NEARLY_CERTAIN)))
        ratio = F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return self.beta * means, -means[:, 0] - self.beta * ratio


OBJECTIVE = Orpo
