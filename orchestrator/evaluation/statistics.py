"""Macro-F1, and how sure a gain is."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from orchestrator.runs.scores import Gain

Z_95 = 1.959964
RESAMPLES = 2000


def macro_f1(pairs: Sequence[tuple[str, str]]) -> float:
    """Of (expected, given) pairs, over the classes that are expected somewhere."""
    expected = Counter(label for label, _ in pairs)
    given = Counter(label for _, label in pairs)
    hits = Counter(label for label, answer in pairs if label == answer)
    return sum(2 * hits[label] / (count + given[label]) for label, count in expected.items()) / len(
        expected
    )


def paired_gain(base: Sequence[float], adapter: Sequence[float]) -> Gain:
    """The mean gain on the same rows, with a 95% interval."""
    differences = np.subtract(adapter, base, dtype=float)
    if {*base, *adapter} <= {0, 1}:
        # Agresti and Min's interval. A bootstrap would claim certainty from three rows won of three.
        rows = len(differences) + 2
        won, lost = (differences > 0).sum() + 0.5, (differences < 0).sum() + 0.5
        centre = (won - lost) / rows
        margin = Z_95 * math.sqrt(won + lost - (won - lost) ** 2 / rows) / rows
        low, high = max(-1.0, centre - margin), min(1.0, centre + margin)
    else:
        random = np.random.RandomState(0)
        means = [random.choice(differences, len(differences)).mean() for _ in range(RESAMPLES)]
        low, high = np.quantile(means, [0.025, 0.975])
    return Gain(gain=float(differences.mean()), low=float(low), high=float(high))
