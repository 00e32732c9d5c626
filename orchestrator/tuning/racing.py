"""Tells trials apart by their losses on the same validation rows, with as few rows as that takes. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

FIRST_ROWS, GROWTH = 24, 4
# Of a one-sided bound, so that of the usual 95% interval.
CONFIDENCE = 0.975
WORST_LOSS = 1e30  # In place of infinity and NaN, which would spoil a mean.


@dataclass(frozen=True)
class Score:
    """A trial's standing at a rung."""

    loss: float
    rows: np.ndarray
    """The losses of the first rows of the validation order. A trial of the first release has none."""
    complete: bool
    """Whether `loss` is that of all validation rows."""
    passed: bool = False
    """Whether the trial has gone on from the rung, and so can score no more rows there."""


@dataclass(frozen=True)
class Verdict:
    kept: list[int]
    """Best first. They are more than the places if rows that would decide cannot be had."""
    lacking: dict[int, int]
    """If any: the trials that must score more rows before there is a verdict, and how many in all."""


def sample_sizes(rows: int) -> list[int]:
    sizes = [FIRST_ROWS]
    while 2 * sizes[-1] <= rows:
        sizes.append(GROWTH * sizes[-1])
    return [*sizes[:-1], rows]


def race(scores: Mapping[int, Score], places: int, sizes: list[int]) -> Verdict:
    """Which trials take the places. One is settled as soon as enough others are surely better or worse."""
    kept: list[int] = []
    open_ = sorted(scores, key=lambda number: (scores[number].loss, number))
    for size in sizes:
        if all(scores[number].complete for number in open_):
            open_.sort(key=lambda number: scores[number].loss)
            break
        if not 0 < places < len(open_):
            break
        short = [number for number in open_ if len(scores[number].rows) < size]
        if short and not any(scores[n].passed or scores[n].complete for n in short):
            return Verdict([], dict.fromkeys(short, size))
        if not (common := min(size, *(len(scores[number].rows) for number in open_))):
            break
        open_.sort(key=lambda number: scores[number].rows[:common].sum())
        worse = surely_worse(np.array([scores[n].rows[:common] for n in open_]), sizes[-1])
        if short:  # There will be no more rows, so all that are in doubt go on.
            return Verdict(kept + [n for i, n in enumerate(open_) if not worse[i, places - 1]], {})
        through, out = worse.sum(0) >= len(open_) - places, worse.sum(1) >= places
        kept += [number for number, flag in zip(open_, through, strict=True) if flag]
        open_ = [number for number, flag in zip(open_, through | out, strict=True) if not flag]
        places -= int(through.sum())
    return Verdict(kept + open_[:places], {})


def surely_worse(rows: np.ndarray, population: float = np.inf) -> np.ndarray:
    """Whether line i's mean loss is above line j's, by a paired t interval.

    The rows are a sample of `population`: the validation set, or else all rows that it stands for.
    """
    count = rows.shape[1]
    if count < 2:
        return np.zeros((len(rows), len(rows)), dtype=bool)
    means, covariance = rows.mean(1), np.atleast_2d(np.cov(rows))
    variance = (covariance.diagonal()[:, None] + covariance.diagonal() - 2 * covariance).clip(0)
    margin = stdtrit(count - 1, CONFIDENCE) * np.sqrt(variance / count * (1 - count / population))
    return np.asarray(means[:, None] - means > margin)


def can_be_told_apart(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(surely_worse(np.array([one, other])).any())


def are_tied(one: Score, other: Score) -> bool:
    rows = on_common_rows(one, other)
    return rows.size > 0 and not can_be_told_apart(*rows)


def on_common_rows(one: Score, other: Score) -> np.ndarray:
    common = min(len(one.rows), len(other.rows))
    return np.array([one.rows[:common], other.rows[:common]])


def gap(one: Score, other: Score) -> float:
    """By how much the first loss is the higher, as far as the rows that both have scored tell."""
    ours, theirs = on_common_rows(one, other).sum(1)
    return float(other.loss * (ours / theirs - 1)) if theirs else one.loss - other.loss
