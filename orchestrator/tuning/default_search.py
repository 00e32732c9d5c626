"""The search of a sweep that has no `sweep.space`: first the learning rate, then the rank. Pure.

`python -m benchmarks.regret` replays it against exhaustive grids. Change nothing here without that.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.tuning.policy import Decision, Entry, Order, catching_up
from orchestrator.tuning.racing import are_tied, gap, race
from orchestrator.tuning.space import Params

RUNG_SHARES = (1 / 9, 1 / 3)
RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
RANKS = (2, 8, 32, 128)
# A loss within this share of the best does as well.
AS_GOOD = 0.01
# While the loss falls steeply, a rank may lag by this share of the fall that is still to come.
MAY_LAG = 0.1


class _Wait(Exception):
    """The search needs results that it has just asked for."""


@dataclass(frozen=True)
class DefaultSearch:
    rungs: int
    sizes: list[int]
    """Of the samples of validation rows that may be asked for. The last is all of them."""
    first: dict[str, Any]
    """The rates to begin with, and their one rank unless all weights are trained."""
    prunes: bool = True
    most_trials: int | None = None

    def decide(self, entries: Sequence[Entry], undrawn: int = 0) -> Decision:
        course = _Course(self, entries)
        with suppress(_Wait):
            if (leader := course.search_rate()) and "lora.rank" in self.first:
                course.search_rank(leader)
            if not self.prunes:  # It may have pruned before the key was changed.
                course.bring([entry.params for entry in entries], self.rungs)
            course.decision.pruned = {entry.number for entry in entries if not entry.ended}
        return course.decision


class _Course:
    """Goes through the search from its start, as far as the scores so far allow."""

    def __init__(self, search: DefaultSearch, entries: Sequence[Entry]) -> None:
        self._search, self._entries, self.decision = search, entries, Decision()

    def search_rate(self) -> Entry | None:
        """At each rung, the field grows for as long as its best rate lies at an edge."""
        search, leader = self._search, None
        fixed = {key: values[0] for key, values in search.first.items()}
        rates, tried = list(search.first["train.lr"]), set[float]()
        for rung in range(search.rungs + 1):
            before, wider, rates = leader, rates, []
            while wider:
                rates += wider
                tried.update(wider)
                field = self.bring([fixed | {"train.lr": rate} for rate in rates], rung)
                leader = self._best(field, rung)
                # A new leader's neighbour gets a second chance, unless that would be a whole run.
                again = leader is None or (leader is not before and rung < search.rungs)
                beside = _neighbours(_rate(leader) if leader else min(rates))
                wider = [r for r in beside if r and r not in (rates if again else tried)]
                if leader is None:
                    wider = [rate for rate in wider if rate < min(rates)]
                elif rung and search.prunes:
                    wider = [rate for rate in wider if self._starts_well(rate, leader)]
            if leader is None:
                return None
            if search.prunes and rung < search.rungs:
                rates = [_rate(entry) for entry in (leader, *_challengers(leader, field, rung))]
                self.decision.pruned |= {e.number for e in field if _rate(e) not in rates}
        return leader

    def _starts_well(self, rate: float, leader: Entry) -> bool:
        """Whether a late neighbour would have gone on from the first rung, beside this leader."""
        beside = filter(None, _neighbours(_rate(leader)))
        field = self.bring([leader.params | {"train.lr": own} for own in beside], 0)
        going_on = _challengers(leader, field, 0)
        self.decision.pruned |= {e.number for e in field} - {e.number for e in going_on}
        return rate in map(_rate, going_on)

    def search_rank(self, leader: Entry) -> None:
        """The smallest rank that does as well at the leader's rate. If none does, larger ones."""
        own = leader.params["lora.rank"]
        if any(self._keeps_up(rank, leader, _does_as_well) for rank in RANKS if rank < own):
            return
        for rank in (rank for rank in RANKS if rank > own):
            if not (larger := self._keeps_up(rank, leader, _is_ahead)):
                return
            leader = larger

    def _keeps_up(
        self, rank: int, leader: Entry, passes: Callable[[Entry, Entry, int], bool]
    ) -> Entry | None:
        """The trial of that rank, if it passes against the leader at each rung and at its end."""
        last = self._search.rungs
        for rung in range(0 if self._search.prunes else last, last + 1):
            if not (field := self.bring([leader.params | {"lora.rank": rank}], rung)):
                return None
            # Ranks differ little at first, so there only one that falls behind is stopped.
            if not (passes if rung or not last else _does_as_well)(field[0], leader, rung):
                self.decision.pruned.add(field[0].number)
                return None
        return field[0]

    def bring(self, points: list[Params], rung: int) -> list[Entry]:
        """The trials at these points, once they have reached the rung, less those that broke."""
        decision, most = self.decision, self._search.most_trials
        field = [entry for entry in self._entries if entry.params in points]
        missing = [point for point in points if all(entry.params != point for entry in field)]
        decision.new = missing[: max(0, most - len(self._entries))] if most else missing
        field = [entry for entry in field if not entry.broken]
        decision.pruned -= {entry.number for entry in field}
        for earlier in range(rung + 1):
            if decision.send(field, Order(earlier, self._search.sizes[0])) or decision.new:
                raise _Wait
        return field

    def _best(self, field: list[Entry], rung: int) -> Entry | None:
        verdict = race({entry.number: entry.score(rung) for entry in field}, 1, self._search.sizes)
        if self.decision.ask(verdict.lacking, rung):
            raise _Wait
        return next((entry for entry in field if entry.number in verdict.kept[:1]), None)


def _challengers(leader: Entry, field: list[Entry], rung: int) -> list[Entry]:
    """Those that go on beside the leader. Early losses favour rates that are too high."""
    if rung:
        return catching_up(leader, (entry for entry in field if entry is not leader), rung)
    by_rate = {_rate(entry): entry for entry in field}
    lower, higher = map(by_rate.get, _neighbours(_rate(leader)))
    promising = higher and (not lower or gap(higher.score(0), lower.score(0)) < 0)
    return [entry for entry in (lower, higher if promising else None) if entry]


def _does_as_well(entry: Entry, leader: Entry, rung: int) -> bool:
    score, best = entry.score(rung), leader.score(rung)
    allowed = max(AS_GOOD * best.loss, MAY_LAG * (best.loss - leader.scores[-1].loss))
    return are_tied(score, best) or gap(score, best) <= allowed


def _is_ahead(entry: Entry, leader: Entry, rung: int) -> bool:
    return gap(entry.score(rung), leader.score(rung)) < -AS_GOOD * leader.score(rung).loss


def _rate(entry: Entry) -> float:
    return float(entry.params["train.lr"])


def _neighbours(rate: float) -> tuple[float, float]:
    """The next lower and the next higher, or 0 at the end of `RATES`."""
    lower, higher = [x for x in RATES if x < rate], [x for x in RATES if x > rate]
    return max(lower, default=0), min(higher, default=0)
