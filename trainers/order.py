"""Which rows form a step, and which rank takes them. Pure functions."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

MOST_PADDING = 0.25


@dataclass(frozen=True)
class MicroBatchLimit:
    """Either bound may be None. One sequence always fits."""

    sequences: int | None = None
    tokens: int | None = None


def steps_per_epoch(rows: int, global_batch: int) -> int:
    return math.ceil(rows / global_batch)


@lru_cache(maxsize=2)
def shuffled(rows: int, seed: int, stream: int) -> np.ndarray:
    # NumPy promises that RandomState's streams never change; Generator's may.
    return np.random.RandomState([seed, stream]).permutation(rows)


def rows_of_step(step: int, rows: int, global_batch: int, seed: int) -> list[int]:
    """Steps count from 1. An epoch holds each row once, so its last batch may be short."""
    epoch, batch = divmod(step - 1, steps_per_epoch(rows, global_batch))
    return shuffled(rows, seed, epoch)[batch * global_batch : (batch + 1) * global_batch].tolist()


def deal(
    lengths: Sequence[int], ranks: int, limit: MicroBatchLimit, *, padded: bool
) -> list[list[list[int]]]:
    """Each rank's micro-batches, as indices into `lengths`, longest first and even in tokens."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        load, rank = loads[0]
        hands[rank].append(index)
        heapq.heapreplace(loads, (load + lengths[index], rank))
    return [_micro_batches(hand, lengths, limit, padded) for hand in hands]


def _micro_batches(
    hand: list[int], lengths: Sequence[int], limit: MicroBatchLimit, padded: bool
) -> list[list[int]]:
    batches: list[list[int]] = []
    tokens = 0
    for index in hand:
        tokens += lengths[index]
        if batches:
            count = len(batches[-1]) + 1
            slots = count * lengths[batches[-1][0]] if padded else tokens
            if (
                count <= (limit.sequences or count)
                and slots <= (limit.tokens or slots)
                and slots - tokens <= MOST_PADDING * slots
            ):
                batches[-1].append(index)
                continue
        batches.append([index])
        tokens = lengths[index]
    return batches
