"""The longest rows that would fit, and what cutting the data to that length would cost."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np

from orchestrator.data.tokens.splits import Split
from trainers.batching.tokens import TokenFile

Cost = Callable[[int], str]
# Below this no task is left, and the model itself is what does not fit.
SHORTEST = 16


def length_advice(longest: int, fits: Callable[[int], object], cost: Cost | None) -> str:
    """A sentence and a space; or nothing, if no length fits."""
    if longest <= SHORTEST or not fits(SHORTEST):
        return ""
    length = bisect_left(range(longest), True, SHORTEST, key=lambda n: not fits(n)) - 1
    price = f", and would {cost(length)}" if cost else ""
    return f"Rows of {longest:,} tokens do not fit. data.max_length={length} does{price}. "


def cost_of_cut(splits: Iterable[Split], overlong: str, length: int) -> str:
    rows = cut = labels = lost = 0
    for tokens in (TokenFile(split.tokens) for split in splits):
        rows, labels = rows + tokens.rows, labels + int(tokens.labelled_counts.sum())
        over = np.unique((np.cumsum(tokens.starts_row) - 1)[tokens.lengths > length])
        cut += len(over)
        start = length if overlong == "truncate" else 0
        for row in over:
            lost += sum(tokens.sequence(i).labelled[start:].sum() for i in tokens.sequences_of(row))
    verb = "cut" if overlong == "truncate" else "drop"
    return f"{verb} {cut:,} of {rows:,} rows and lose {lost / labels:.1%} of the labelled tokens"
