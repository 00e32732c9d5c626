"""Ranges of characters or of tokens."""

from collections.abc import Iterable

import numpy as np

from orchestrator.templates.conversation import Span


def gaps(spans: Iterable[Span], length: int) -> list[Span]:
    found, reached = [], 0
    for start, end in [*sorted(spans), (length, length)]:
        if start > reached:
            found.append((reached, start))
        reached = max(reached, end)
    return found


def covered(spans: Iterable[Span], length: int) -> np.ndarray:
    """For each place, whether it lies in a span."""
    flags = np.zeros(length, dtype=bool)
    for start, end in spans:
        flags[start:end] = True
    return flags


def shared_length(one: str, other: str) -> int:
    """Of what both begin with. It halves, as `os.path.commonprefix` takes a step for each letter."""
    if one.startswith(other):
        return len(other)
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
