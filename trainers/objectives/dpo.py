"""Direct preference optimization (Rafailov et al., 2023)."""

import torch
import torch.nn.functional as F

from trainers.batching.batches import put_on
from trainers.objectives.base import Predictions
from trainers.objectives.pairs import PairObjective


class Dpo(PairObjective):
    needs_reference = True

    def rewards_and_losses(self, predictions: Predictions) -> tuple[torch.Tensor, torch.Tensor]:
        own, micro = predictions.by_sequence(), predictions.micro_batch
        reference = put_on(own.device, self.reference[micro.file.path][micro.indices], own.dtype)
        rewards = self.beta * (own - reference).view(-1, 2)
        return rewards, -F.logsigmoid(rewards[:, 0] - rewards[:, 1])


OBJECTIVE = Dpo
