"""The beginning that all of a job's prompts share, computed once."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import DynamicCache, DynamicLayer

from trainers.generation.decoding import Decoder
from trainers.generation.decoding_rules import rescales_positions, shared_prefix
from trainers.modeling.probe import tolerance_of


class PromptPrefix:
    """Padding then stands between it and the rest, which only plain attention can be told to skip."""

    def __init__(
        self, prompts: Sequence[np.ndarray], max_new_tokens: int, decoder: Decoder
    ) -> None:
        """All ranks of a copy make theirs together."""
        self.length, self._decoder = 0, decoder
        self._cache: Any = None
        length, longest = shared_prefix(prompts), max(map(len, prompts))
        layers = DynamicCache(config=decoder.model.config).layers
        if (
            not length
            or any(type(one) is not DynamicLayer for one in layers)
            or rescales_positions(decoder.text_config, longest + max_new_tokens)
        ):
            return
        tokens = torch.tensor(prompts[0][None, :length], dtype=torch.long, device=decoder.device)
        with decoder.running():
            self._cache = decoder.read(tokens, torch.ones_like(tokens), None, 0)
            widest_gap = longest - min(map(len, prompts))
            if type(self._cache) is DynamicCache and self._skips_padding(tokens, widest_gap):
                self.length = length
            else:
                self._cache = None

    def cache_for(self, rows: int) -> Any:
        """A copy, since decoding adds to it; or None."""
        if not self.length:
            return None
        cache = copy.deepcopy(self._cache)
        cache.batch_repeat_interleave(rows)
        return cache

    def _skips_padding(self, prefix: torch.Tensor, widest_gap: int) -> bool:
        decoder, length = self._decoder, prefix.shape[1]

        def continued(gap: int) -> torch.Tensor:
            tokens, mask = F.pad(prefix, (0, gap)), F.pad(torch.ones_like(prefix), (0, gap))
            logits: torch.Tensor = decoder.model(
                input_ids=prefix[:, -1:],
                attention_mask=F.pad(mask, (0, 1), value=1),
                position_ids=torch.full_like(prefix[:, -1:], length),
                past_key_values=decoder.read(tokens, mask, copy.deepcopy(self._cache), length),
            ).logits
            return logits.float().log_softmax(-1)

        difference = (continued(0) - continued(widest_gap)).abs().mean()
        return bool(decoder.from_head(difference) <= tolerance_of(decoder.dtype))
