"""Runs one of the product's policies on recorded curves, in place of training."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from orchestrator.tuning.default_search import RUNG_SHARES, DefaultSearch
from orchestrator.tuning.policy import Entry, Halving
from orchestrator.tuning.racing import WORST_LOSS, Score, can_be_told_apart, sample_sizes
from orchestrator.tuning.rungs import halving_shares, rung_steps
from orchestrator.tuning.space import FIRST_RATES, GENEROUS_RANK

CURVES = Path(__file__).with_name("curves")
VALIDATIONS, EARLIEST_RUNG = 5, 4


class Grid:
    """A point is a rate and a rank."""

    def __init__(self, file):
        stored = np.load(file)
        self.rates, self.ranks = stored["rates"].tolist(), stored["ranks"].tolist()
        self.labelled, self.steps = stored["labelled"], int(stored["steps"][-1])
        self.eval_every, self.points = (
            self.steps // VALIDATIONS,
            list(product(self.rates, self.ranks)),
        )
        self.plain = self._by_point(stored["losses"], stored["steps"])
        self.averaged = self._by_point(stored["averaged_losses"], stored["averaged_steps"])

    def _by_point(self, losses, steps):
        losses = np.nan_to_num(losses.astype(float), nan=WORST_LOSS, posinf=WORST_LOSS)
        return {
            (rate, rank): dict(zip(steps.tolist(), losses[j, i], strict=True))
            for (i, rate), (j, rank) in product(enumerate(self.rates), enumerate(self.ranks))
        }

    def score(self, point, step, rows=None, *, averaging=False):
        """As `score_at` reads it from a trial's folder."""
        curve, every = self.plain[point], self.eval_every
        averaging &= step < self.steps
        rows = None if step % every == 0 and not averaging else rows
        found = [curve[at] for at in range(every, step + 1, every)]
        found.append(self.averaged[point][step] if averaging else curve[step])
        best = min((losses[:rows] for losses in found), key=np.sum)
        return Score(best.sum() / self.labelled[:rows].sum(), best, len(best) == len(self.labelled))


def grids():
    return {file.stem: Grid(file) for file in sorted(CURVES.glob("*.npz"))}


@dataclass(frozen=True)
class Result:
    winner: tuple[float, int]
    regret: float
    """How far its loss is above the grid's best, as a share of that."""
    tied: bool
    runs: float
    share: float


def replay(grid, policy, rungs, points, averaging=False):
    entries, steps, stops = [], {}, [*rungs, grid.steps]

    def add(params):
        entries.append(Entry(len(entries) + 1, params))

    def point_of(entry):
        return entry.params["train.lr"], entry.params["lora.rank"]

    for rate, rank in points:
        add({"train.lr": rate, "lora.rank": rank})
    while (decision := policy.decide(entries)).orders or decision.new:
        for params in decision.new:
            add(params)
        for number, order in decision.orders.items():
            entry, steps[number] = entries[number - 1], stops[order.rung]
            score = grid.score(point_of(entry), steps[number], order.rows, averaging=averaging)
            scores = [*(replace(old, passed=True) for old in entry.scores[: order.rung]), score]
            entries[number - 1] = replace(entry, scores=scores, ended=order.rung == len(rungs))
    validated = {
        point_of(entries[n - 1]): step - step % grid.eval_every for n, step in steps.items()
    }
    delivered = {point: grid.score(point, step) for point, step in validated.items() if step}
    winner = min(delivered, key=lambda point: delivered[point].loss)
    best = min(
        (grid.score(point, grid.steps) for point in points or grid.points),
        key=lambda score: score.loss,
    )
    tied, runs = (
        not can_be_told_apart(delivered[winner].rows, best.rows),
        sum(steps.values()) / grid.steps,
    )
    return Result(
        winner,
        delivered[winner].loss / best.loss - 1,
        tied,
        runs,
        runs / len(points or grid.points),
    )


def default_search(grid, averaging=True):
    rungs = rung_steps(RUNG_SHARES, grid.steps, grid.eval_every, EARLIEST_RUNG)
    first = {"train.lr": FIRST_RATES, "lora.rank": [GENEROUS_RANK]}
    return DefaultSearch(len(rungs), sample_sizes(len(grid.labelled)), first), rungs, [], averaging


def halving(grid, averaging=True):
    """Over the grid's four middle rates, at three ranks. It is held to those twelve points alone."""
    points = list(product(grid.rates[1:-1], grid.ranks[:3]))
    rungs = rung_steps(halving_shares(len(points), 3), grid.steps, grid.eval_every, EARLIEST_RUNG)
    return Halving(len(rungs), sample_sizes(len(grid.labelled)), 3), rungs, points, averaging


POLICIES = {
    "default": default_search,
    "default, unaveraged": partial(default_search, averaging=False),
    "halving": halving,
    "halving, unaveraged": partial(halving, averaging=False),
}
