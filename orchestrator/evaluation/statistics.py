"""Macro-F1, and how sure a gain is."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from orchestrator.runs.scores import Gain

Z_95 = 1.959964
RESAMPLES = 2000
# How many values are resampled at once, which bounds the memory of a large test.
VALUES_AT_ONCE = 2**20


def macro_f1(pairs: Sequence[tuple[str, str]]) -> float:
    """Of (expected, given) pairs, over the classes that are expected somewhere."""
    expected = Counter(label for label, _ in pairs)
    given = Counter(label for _, label in pairs)
    hits = Counter(label for label, answer in pairs if label == answer)
    f1s = [2 * hits[label] / (count + given[label]) for label, count in expected.items()]
    return sum(f1s) / len(f1s)


def paired_gain(base: Sequence[float], adapter: Sequence[float]) -> Gain:
    """The mean gain on the same rows, with a 95% interval."""
    differences = np.subtract(adapter, base, dtype=float)
    gain = float(differences.mean())
    if {*base, *adapter} <= {0, 1}:
        low, high = _agresti_min(differences)
    elif np.allclose(differences, gain, atol=0):  # All rows are won, or lost, by the same amount.
        size = 0.5 if {*base, *adapter} == {0.5} else abs(gain)  # Votes that all tie.
        low, high = (size * end for end in _agresti_min(differences))
    else:
        low, high = _bootstrap(differences)
    return Gain(gain=gain, low=float(low), high=float(high))


def grouped_gain(
    base: Sequence[float], adapter: Sequence[float], weights: Sequence[float], groups: Sequence[int]
) -> Gain:
    """The weighted mean gain, where the scores of one group are no separate evidence."""
    from scipy.stats import t

    alone, members = paired_gain(base, adapter), np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(members, weights)
    if len(sizes) == len(base) and len(set(weights)) == 1:
        return alone
    sums = np.bincount(members, np.subtract(adapter, base, dtype=float) * weights)
    gain, count = float(sums.sum() / sizes.sum()), len(sizes)
    if count == 1:
        return Gain(gain=gain, low=-abs(gain), high=abs(gain))
    error = math.sqrt(count / (count - 1) * np.square(sums - gain * sizes).sum()) / sizes.sum()
    margin = float(t.ppf(0.975, count - 1) * error)
    # Never narrower than if they were separate.
    low, high = max(margin, alone.gain - alone.low), max(margin, alone.high - alone.gain)
    if {*base, *adapter} <= {0, 1}:
        return Gain(gain=gain, low=max(-1.0, gain - low), high=min(1.0, gain + high))
    return Gain(gain=gain, low=gain - low, high=gain + high)


def _agresti_min(differences: np.ndarray) -> tuple[float, float]:
    """For rows won and lost. A bootstrap would claim certainty from three rows won of three."""
    rows = len(differences) + 2
    won, lost = (differences > 0).sum() + 0.5, (differences < 0).sum() + 0.5
    centre = (won - lost) / rows
    margin = Z_95 * math.sqrt(won + lost - (won - lost) ** 2 / rows) / rows
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def _bootstrap(differences: np.ndarray) -> tuple[float, float]:
    """By percentiles: scipy's default, BCa, adds a jackknife whose cost is the rows squared."""
    from scipy.stats import bootstrap

    batch = max(1, VALUES_AT_ONCE // len(differences))
    return bootstrap(
        [differences], np.mean, n_resamples=RESAMPLES, batch=batch, method="percentile", rng=0
    ).confidence_interval
