"""Decoding of a batch, such that each row gets the answer that it would get alone."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from trainers.batching.tokens import TokenSequence
from trainers.generation.decoding_rules import chunk_width, takes_chunks, takes_padding
from trainers.generation.sampling import next_tokens
from trainers.job import PREFILL_TOKENS, Sampling

# Not cuDNN's, which plans anew for each length, and corrupts answers on some GPUs (pytorch#193893).
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SCORED_AT_ONCE = 256


@dataclass(frozen=True)
class Decoder:
    model: PreTrainedModel
    dtype: torch.dtype
    device: torch.device
    prefill_tokens: int = PREFILL_TOKENS
    from_head: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    """In a pipeline, gives every rank the value of the one that has the logits."""
    sampling: Sampling = Sampling()  # noqa: RUF009

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @contextmanager
    def running(self) -> Iterator[None]:
        # transformers fills unset options from the model's own: sampling, repetition penalties.
        own, self.model.generation_config = self.model.generation_config, GenerationConfig()
        self.model.eval()
        try:
            with torch.no_grad(), sdpa_kernel(ATTENTION_KERNELS):
                yield
        finally:
            self.model.generation_config = own

    def read(self, input_ids: torch.Tensor, mask: torch.Tensor, cache: Any, start: int) -> Any:
        """Adds the columns from `start` on to the cache, in chunks. Call it within `running`."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        width = chunk_width(self.prefill_tokens, len(input_ids))
        for first in range(start, input_ids.shape[1], width):
            end = min(first + width, input_ids.shape[1])
            output = self.model.base_model(
                input_ids=input_ids[:, first:end],
                attention_mask=mask[:, :end],
                position_ids=positions[:, first:end],
                past_key_values=cache,
                use_cache=True,
            )
            cache = getattr(output, "past_key_values", None)
            del output  # Its hidden states would stand beside the next chunk's.
        return cache

    def decode(
        self,
        prompts: Sequence[np.ndarray],
        stop_tokens: Sequence[int],
        max_new_tokens: int,
        *,
        prefix: Any = None,
        on_tokens: Callable[[list[int]], None] | None = None,
        keys: Sequence[int] = (),
    ) -> list[list[int]]:
        """Each answer, with the stop token if it came to one. `prefix` is a cache for every row.

        Rows with the same key make the same draws.
        """
        start = 0 if prefix is None else prefix.get_seq_length()
        tokens, mask, ends = self._laid_out(prompts, start, stop_tokens[0])
        stops, begins = (torch.tensor(x, device=self.device) for x in (stop_tokens, ends))
        width = min(ends)

        def choose(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            column, named = so_far.shape[1], keys or range(len(ends))
            draws = [(key, max(0, column - end)) for key, end in zip(named, ends, strict=True)]
            chosen = self.from_head(next_tokens(scores, self.sampling, draws))
            if column < max(ends):
                chosen = torch.where(column < begins, tokens[:, column], chosen)
            return scores.zero_().scatter_(1, chosen[:, None], 1)

        def has_ended(so_far: torch.Tensor, _scores: object) -> torch.Tensor:
            if on_tokens:
                on_tokens(so_far[:, -1].tolist())
            answered = so_far.shape[1] - begins
            return (answered > 0) & (
                torch.isin(so_far[:, -1], stops) | (answered >= max_new_tokens)
            )

        with self.running():
            cache = prefix
            if takes_chunks(self.text_config, max(ends) + max_new_tokens):
                # The last chunk is left to `generate`, which needs its logits.
                chunk = chunk_width(self.prefill_tokens, len(prompts))
                read = start + (width - 1 - start) // chunk * chunk
                cache = self.read(tokens[:, :read], mask[:, :read], cache, start)
            outputs = self.model.generate(
                input_ids=tokens[:, :width],
                attention_mask=mask[:, :width],
                do_sample=False,
                use_cache=True,
                max_new_tokens=max(ends) - width + max_new_tokens,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([has_ended]),
                **({} if cache is None else {"past_key_values": cache}),
            )
        return [
            _up_to_stop(row[end : end + max_new_tokens], stop_tokens)
            for row, end in zip(outputs.tolist(), ends, strict=True)
        ]

    def loss(self, sequence: TokenSequence, prefix: Any = None) -> float:
        """Summed over its labelled tokens, which are its last."""
        if not (count := int(sequence.labelled.sum())):
            return 0.0
        tokens = torch.tensor(sequence.input_ids[None], dtype=torch.long, device=self.device)
        mask, end, total = torch.ones_like(tokens), len(sequence) - 1, 0.0
        first, width, cache = 0 if prefix is None else prefix.get_seq_length(), end, prefix
        keeps_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        with self.running():
            if takes_chunks(self.text_config, len(sequence)):
                read = max(first, min(end - count, end - SCORED_AT_ONCE))
                cache = self.read(tokens[:, :read], mask[:, :read], cache, first)
                first, width = read, SCORED_AT_ONCE
            for start in range(first, end, width):
                stop = min(start + width, end)
                scored = stop - max(start, end - count)
                output = self.model(
                    input_ids=tokens[:, start:stop],
                    attention_mask=mask[:, :stop],
                    use_cache=True,
                    **({} if cache is None else {"past_key_values": cache}),
                    **({"logits_to_keep": scored} if keeps_logits else {}),
                )
                cache, logits = getattr(output, "past_key_values", None), output.logits[0, -scored:]
                targets = tokens[0, stop - scored + 1 : stop + 1]
                own = F.cross_entropy(logits.float(), targets, reduction="sum")
                total += float(self.from_head(own))
        return total

    def _laid_out(
        self, prompts: Sequence[np.ndarray], prefix: int, filler: int
    ) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
        """Tokens, mask, and the column at which each prompt ends.

        Padding stands after the prefix. Where a model cannot skip it, all rows begin together
        instead, and the longer are fed the rest of their prompts while the shorter answer.
        """
        width, padded = max(map(len, prompts)), takes_padding(self.text_config)
        ends = [width if padded else len(prompt) for prompt in prompts]
        tokens = np.full((len(prompts), width), filler, np.int64)
        mask = np.zeros_like(tokens)
        for row, (prompt, end) in enumerate(zip(prompts, ends, strict=True)):
            slots = np.r_[:prefix, prefix + end - len(prompt) : end]
            tokens[row, slots], mask[row, slots] = prompt, 1
        return (
            torch.tensor(tokens, device=self.device),
            torch.tensor(mask, device=self.device),
            ends,
        )


def _up_to_stop(tokens: list[int], stop_tokens: Sequence[int]) -> list[int]:
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stop_tokens), None)]
