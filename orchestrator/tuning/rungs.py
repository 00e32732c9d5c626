"""The steps at which trials are compared. Pure."""

import math
from collections.abc import Iterable

# A validation within this share of a rung's step takes its place: the trial saves there anyway.
NEAR = 0.25
MOST_AVERAGED = 8


def halving_shares(trials: int, reduction: int) -> list[float]:
    """Of a run, for as many rungs as leave one trial or a few."""
    count = max(1, int(math.log(trials, reduction) + 0.25)) if trials > 1 else 0
    return [reduction**-halvings for halvings in range(count, 0, -1)]


def rung_steps(shares: Iterable[float], steps: int, eval_every: int, earliest: int) -> list[int]:
    rungs: list[int] = []
    for share in shares:
        step = max(earliest, round(share * steps))
        validation = max(round(step / eval_every), math.ceil(earliest / eval_every)) * eval_every
        near = abs(validation - step) <= NEAR * step and validation < steps
        rungs.append(validation if near else step)
        earliest = rungs[-1] + 1
    return [step for step in rungs if step < steps]


def averaged_steps(rung: int) -> tuple[int, ...]:
    """Spread over the last third of the way to the rung."""
    window = math.ceil(rung / 3)
    return tuple(reversed(range(rung, rung - window, -math.ceil(window / MOST_AVERAGED))))


def rescaled(rung: int, steps: int, eval_every: int, own_steps: int, own_eval_every: int) -> int:
    """The same share of a trial's own schedule: at one of its validations, if the rung is one."""
    unit = 1 if rung % eval_every else own_eval_every
    return min(own_steps, max(1, round(rung / steps * own_steps / unit)) * unit)
