"""Which rows form a step. Pure functions."""

import math
from functools import lru_cache

import numpy as np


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


def validation_order(rows: int) -> np.ndarray:
    """Any beginning of it is a random sample, however the file is sorted."""
    return np.random.RandomState(0).permutation(rows)
