"""NEFTune: uniform noise on the embeddings of training rows (arXiv 2310.05914).

transformers scales it by the padded batch's width, and draws it for a batch. Here it is scaled and
drawn for each sequence, so that no layout changes it.
"""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from trainers.batching.batches import MicroBatch


def noise_seed(seed: int, step: int, sequence: int) -> int:
    return int(np.random.SeedSequence([seed, step, sequence], spawn_key=[1]).generate_state(1)[0])


class EmbeddingNoise:
    def __init__(self, embeddings: nn.Module, alpha: float, seed: int, cleanup: ExitStack) -> None:
        self._alpha, self._seed = alpha, seed
        self._next: tuple[int, MicroBatch] | None = None
        cleanup.enter_context(embeddings.register_forward_hook(self._add))

    def expect(self, step: int, micro: MicroBatch) -> None:
        """The next forward pass is that of this batch, which shares no prefix."""
        self._next = step, micro

    def _add(self, _module: nn.Module, _inputs: object, states: torch.Tensor) -> torch.Tensor:
        if self._next is None:
            return states
        (step, micro), self._next = self._next, None
        noise, width = torch.zeros_like(states), states.shape[-1]
        places = zip(micro.indices, micro.batch.edges, micro.batch.lengths, strict=False)
        for index, start, scored in places:
            length = len(micro.file.sequence(index))
            bound = self._alpha / math.sqrt(length * width)
            chance = torch.Generator(states.device).manual_seed(noise_seed(self._seed, step, index))
            drawn = states.new_empty(length, width).uniform_(-bound, bound, generator=chance)
            noise.view(-1, width)[start : start + scored] = drawn[:scored]
        return states + noise
