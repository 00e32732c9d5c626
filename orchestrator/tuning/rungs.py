"""The steps at which trials are compared, and which of them go on. Pure functions."""

import math
from collections.abc import Mapping


def rung_steps(
    steps: int, eval_every: int, trials: int, reduction: int, earliest: int
) -> list[int]:
    """Each is a validation that the trial makes anyway, so pruning leaves its curve as it is."""
    if trials < 2:
        return []
    count = 1
    while reduction ** (count + 1) <= trials:
        count += 1
    rungs: list[int] = []
    least = max(1, math.ceil(earliest / eval_every))
    for halvings in range(count, 0, -1):
        validations = max(least, round(steps / reduction**halvings / eval_every))
        rungs.append(validations * eval_every)
        least = validations + 1
    return [step for step in rungs if step < steps]


def rescaled(rung: int, steps: int, own_steps: int, own_eval_every: int) -> int:
    """For a trial with a schedule of its own: its validation nearest the same share of its run."""
    return min(own_steps, max(1, round(rung / steps * own_steps / own_eval_every)) * own_eval_every)


def survivors(waiting: Mapping[int, float], entrants: int, reduction: int) -> list[int]:
    """Best first. `entrants` includes those that ended on their way to this rung."""
    ranked = sorted(waiting, key=lambda number: (waiting[number], number))
    return ranked[: max(1, int(entrants / reduction + 0.5))]
