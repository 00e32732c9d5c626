"""Draws the next tokens, such that a row's answer is the same in any batch and on any number of workers."""

from collections.abc import Sequence

import numpy as np
import torch

from trainers.job import Sampling


def next_tokens(
    logits: torch.Tensor, sampling: Sampling, draws: Sequence[tuple[int, int]]
) -> torch.Tensor:
    """`draws` names each row, and the place in its answer."""
    if not sampling.temperature:
        return logits.argmax(1)
    most = min(sampling.top_k or logits.shape[1], logits.shape[1])
    likeliest, tokens = logits.float().topk(most)
    chances = ((likeliest - likeliest[:, :1]) / sampling.temperature).softmax(1)
    chances *= chances.cumsum(1) - chances < sampling.top_p
    bounds = chances.cumsum(1)
    uniform = [np.random.RandomState([sampling.seed, *draw]).random_sample() for draw in draws]
    points = bounds.new_tensor(uniform)[:, None] * bounds[:, -1:]
    return tokens.gather(1, torch.searchsorted(bounds, points).clamp(max=most - 1))[:, 0]
