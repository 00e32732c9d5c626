"""Finds the beginnings that sequences share. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

# A shorter run saves less than attending to it apart costs.
LEAST_SHARED = 8


@dataclass(frozen=True)
class Run:
    """Positions `start` to `end` of every sequence whose path holds it."""

    start: int
    end: int
    ancestors: tuple[int, ...]
    sequence: int
    """One of those sequences."""

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class PrefixTree:
    runs: list[Run]
    """Depth first: all that continues a run stands right after it."""
    paths: list[tuple[int, ...]]
    """For each sequence, the runs that spell it."""

    @classmethod
    def unshared(cls, lengths: Sequence[int]) -> "PrefixTree":
        runs = [Run(0, length, (), index) for index, length in enumerate(lengths)]
        return cls(runs, [(index,) for index in range(len(lengths))])

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "PrefixTree":
        order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
        common = np.array([common_length(sequences[a], sequences[b]) for a, b in pairwise(order)])
        runs: list[Run] = []
        paths: list[tuple[int, ...]] = [()] * len(sequences)
        # Sorted neighbours that agree up to `start`, and the runs that they have so far.
        waiting: list[tuple[int, int, int, tuple[int, ...]]] = [(0, len(order), 0, ())] * bool(
            order
        )
        while waiting:
            first, stop, start, path = waiting.pop()
            alone, between = stop - first == 1, common[first : stop - 1]
            end = len(sequences[order[first]]) if alone else int(between.min())
            if end - start >= (1 if alone else LEAST_SHARED):
                runs.append(Run(start, end, path, order[first]))
                start, path = end, (*path, len(runs) - 1)
            if alone:
                paths[order[first]] = path
            else:
                cuts = [first, *(first + 1 + np.flatnonzero(between == end)).tolist(), stop]
                waiting += [(a, b, start, path) for a, b in pairwise(cuts)][::-1]
        return cls(runs, paths)


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
