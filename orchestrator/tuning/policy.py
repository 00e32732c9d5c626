"""What each trial of a sweep does next, from the scores so far. Pure.

A policy keeps no state. So a new driver goes on where the last one stopped, and when a sweep is
extended, a pruned trial comes back if the larger field lets it pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from orchestrator.tuning.racing import Score, are_tied, gap, race
from orchestrator.tuning.space import Params


@dataclass(frozen=True)
class Entry:
    """A trial, as a policy sees it."""

    number: int
    params: Params
    scores: Sequence[Score] = ()
    """At each rung that it has reached, and then at its end."""
    ended: bool = False
    """Whether it has trained to its end, which may have come before a rung."""
    broken: bool = False

    def has_reached(self, rung: int) -> bool:
        return self.ended or rung < len(self.scores)

    def score(self, rung: int) -> Score:
        return self.scores[min(rung, len(self.scores) - 1)]


@dataclass(frozen=True)
class Order:
    rung: int
    """The one to train to. After the last comes the trial's end."""
    rows: int
    """How many validation rows to have scored there."""


@dataclass
class Decision:
    """With no orders and no new points, the search is over."""

    orders: dict[int, Order] = field(default_factory=dict)
    pruned: set[int] = field(default_factory=set)
    new: list[Params] = field(default_factory=list)

    def send(self, entries: Iterable[Entry], order: Order) -> bool:
        """Orders those that have not reached the rung, and says whether there are any."""
        behind = [entry.number for entry in entries if not entry.has_reached(order.rung)]
        self.orders |= dict.fromkeys(behind, order)
        return bool(behind)

    def ask(self, lacking: dict[int, int], rung: int) -> bool:
        self.orders |= {number: Order(rung, rows) for number, rows in lacking.items()}
        return bool(lacking)


@dataclass(frozen=True)
class Halving:
    """Successive halving: one in `reduction` goes on from each rung."""

    rungs: int
    sizes: list[int]
    """Of the samples of validation rows that may be asked for. The last is all of them."""
    reduction: int
    waits: bool = True
    """If not, it is ASHA: a trial goes on as soon as it is among the best that have arrived."""

    def decide(self, entries: Sequence[Entry], undrawn: int = 0) -> Decision:
        decision, entrants = Decision(), len(entries) + undrawn
        going = [entry for entry in entries if not entry.broken]
        for rung in range(self.rungs):
            if (decision.send(going, Order(rung, self.sizes[0])) or undrawn) and self.waits:
                return decision
            arrived = [entry for entry in going if entry.has_reached(rung)]
            # One that has ended by here needs no place.
            waiting = [e for e in arrived if not (e.ended and len(e.scores) <= rung + 1)]
            entrants = places(entrants if self.waits else len(arrived), self.reduction)
            verdict = race({e.number: e.score(rung) for e in waiting}, entrants, self.sizes)
            if decision.ask(verdict.lacking, rung):
                return decision
            going = [
                entry
                for entry in waiting
                if entry.number in verdict.kept or (not self.waits and entry.score(rung).passed)
            ]
            if self.waits and going and 0 < rung == self.rungs - 1:
                leader = min(going, key=lambda entry: verdict.kept.index(entry.number))
                others = [entry for entry in waiting if entry.number not in verdict.kept]
                going += catching_up(leader, others, rung) or tied_runner_up(leader, others, rung)
            decision.pruned |= {e.number for e in waiting} - {e.number for e in going}
        decision.send(going, Order(self.rungs, self.sizes[-1]))
        return decision


def places(entrants: int, reduction: int) -> int:
    return max(1, int(entrants / reduction + 0.5))


def catching_up(leader: Entry, others: Iterable[Entry], rung: int) -> list[Entry]:
    """The one, if any, that would pass the leader if its gap closed as much again as since the last rung.

    Early losses favour rates that are too high, and this is how a lower one shows that it will win.
    One that is still behind where the leader was then has only recovered from a bad start.
    """

    def next_gap(entry: Entry) -> float:
        now, before = (gap(entry.score(at), leader.score(at)) for at in (rung, rung - 1))
        return 2 * now - before

    near = (entry for entry in others if gap(entry.score(rung), leader.score(rung - 1)) < 0)
    closest = min(near, key=next_gap, default=None)
    return [closest] if closest and next_gap(closest) < 0 else []


def tied_runner_up(leader: Entry, others: Iterable[Entry], rung: int) -> list[Entry]:
    """The next best, if the rows cannot tell it from the leader. Chance would decide between them."""
    best = leader.score(rung)
    nearest = min(others, key=lambda entry: gap(entry.score(rung), best), default=None)
    return [nearest] if nearest and are_tied(nearest.score(rung), best) else []
