"""What the preference objectives share. A row is two sequences: the chosen one, then the rejected one."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from trainers.batching.tokens import TokenFile
from trainers.objectives.base import Objective, Predictions


class PairObjective(Objective):
    metrics = ("loss", "reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")

    def __init__(self, beta: float, by_ranking: bool = False) -> None:
        """With `by_ranking`, trials are compared by their pairs' order, on which beta has no bearing."""
        self.beta, self._by_ranking = beta, by_ranking

    @abstractmethod
    def rewards_and_losses(self, predictions: Predictions) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair's two rewards, and its loss."""

    def sums(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        rewards, losses = self.rewards_and_losses(predictions)
        chosen, rejected = rewards.detach().unbind(1)
        right = (1 + torch.sign(chosen - rejected)) / 2  # A tie is half right.
        each = (losses, right, chosen - rejected, chosen, rejected)
        return {name: part.sum().float() for name, part in zip(self.metrics, each, strict=True)}

    def denominator(self, file: TokenFile, rows: Sequence[int]) -> int:
        return len(rows)

    def row_loss(self, sums: torch.Tensor) -> torch.Tensor:
        return 1 - sums[..., 1] if self._by_ranking else sums[..., 0]
