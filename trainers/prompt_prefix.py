"""The beginning that all of a job's prompts share, computed once."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, DynamicLayer

from trainers.engines.base import Engine
from trainers.prefixes import LEAST_SHARED, common_length
from trainers.probe import tolerance_of

PROBE_TOKENS = 4


class PromptPrefix:
    """Padding then stands between it and the rest, which only plain attention can be told to skip."""

    def __init__(self, prompts: Sequence[np.ndarray], engine: Engine) -> None:
        """A collective. Call it under mixed precision, without gradients."""
        self.length, self._engine = 0, engine
        self._cache: Any = None
        length = min(min(common_length(prompts[0], p), len(p) - 1) for p in prompts)
        layers = DynamicCache(config=engine.model.config).layers
        if (
            len(prompts) < 2
            or length < LEAST_SHARED
            or any(type(one) is not DynamicLayer for one in layers)
        ):
            return
        tokens = torch.tensor(
            prompts[0][None, :length], dtype=torch.long, device=engine.ranks.device
        )
        output = engine.model(input_ids=tokens, use_cache=True, **self._last_logits(1))
        self._cache = getattr(output, "past_key_values", None)
        widest_gap = max(map(len, prompts)) - min(map(len, prompts))
        if type(self._cache) is DynamicCache and all(
            engine.ranks.gather(self._skips_padding(tokens, widest_gap))
        ):
            self.length = length

    def options(self, rows: int) -> dict[str, Any]:
        """For `generate`, which adds to the cache that it is given."""
        if not self.length:
            return {}
        cache = copy.deepcopy(self._cache)
        cache.batch_repeat_interleave(rows)
        return {"past_key_values": cache}

    def _last_logits(self, count: int) -> dict[str, int]:
        return {"logits_to_keep": count} if self._engine.model._supports_logits_to_keep() else {}

    def _skips_padding(self, prefix: torch.Tensor, widest_gap: int) -> bool:
        def continued(gap: int) -> torch.Tensor:
            tokens = torch.cat([prefix.new_zeros(1, gap), prefix[:, -PROBE_TOKENS:]], 1)
            mask = torch.ones(
                1, prefix.shape[1] + tokens.shape[1], dtype=torch.long, device=prefix.device
            )
            mask[:, prefix.shape[1] :][:, :gap] = 0
            logits: torch.Tensor = self._engine.model(
                input_ids=tokens,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1)[:, prefix.shape[1] :],
                past_key_values=copy.deepcopy(self._cache),
                **self._last_logits(PROBE_TOKENS),
            ).logits
            return logits[0, -PROBE_TOKENS:].float().log_softmax(1)

        difference = (continued(0) - continued(widest_gap)).abs().mean()
        return bool(difference <= tolerance_of(self._engine.dtype))
