"""Which rank takes which rows of a step, and in which micro-batches. Pure."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trainers.batching.prefixes import PrefixTree, Run
from trainers.job import MicroBatchLimit

MOST_PADDING = 0.25
# A token that is shared is not computed again, but each run below it holds its keys and values.
SHARED_MEMORY = 1 / 4

Batches = list[list[int]]
"""One rank's micro-batches, each as the numbers of its sequences."""


@dataclass(frozen=True)
class Group:
    """What goes into one micro-batch undivided: a sequence, or all those of a row."""

    sequences: Sequence[int]
    runs: dict[int, int]
    """The length of each run on their paths."""
    tokens: int
    """Of all its sequences, shared or not."""
    width: int
    """Of each sequence when they are padded."""
    long: bool
    """Long groups never share a micro-batch with short ones."""

    @classmethod
    def of(
        cls,
        tree: PrefixTree,
        members: Sequence[int],
        least_width: int = 0,
        long_from: int | None = None,
    ) -> "Group":
        runs = {run: len(tree.runs[run]) for index in members for run in tree.paths[index]}
        lengths = [tree.runs[tree.paths[index][-1]].end for index in members]
        long = long_from is not None and max(lengths) > long_from
        return cls(members, runs, sum(lengths), max(least_width, *lengths), long)


@dataclass(frozen=True)
class Costs:
    """In multiples of one token's way through the linear layers."""

    attended: float = 0.0
    """Each earlier token that it attends to."""
    labelled: float = 0.0
    """Its logits."""
    sequence: float = 0.0
    """Each sequence, whatever its length."""

    @classmethod
    def of(cls, width: int, layers: int, vocabulary: int) -> "Costs":
        """A layer has about 12 x width x width weights in use, in dense models and mixtures alike."""
        return cls(1 / (3.5 * width), vocabulary / (12 * width * layers))

    def of_run(self, run: Run) -> float:
        return len(run) * (1 + self.attended * (run.start + run.end) / 2)


def balance(
    rows: Sequence[Sequence[int]],
    tree: PrefixTree,
    labelled: Sequence[int],
    ranks: int,
    costs: Costs,
) -> list[list[int]]:
    """Each rank's share of the rows, which are given as their sequences.

    The dearest goes first, each to the rank that would then end soonest. A rank pays for a run once.
    """
    prices = [costs.of_run(run) for run in tree.runs]
    runs = [{run for index in row for run in tree.paths[index]} for row in rows]
    own = [sum(costs.sequence + costs.labelled * labelled[i] for i in row) for row in rows]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    held: list[set[int]] = [set() for _ in range(ranks)]
    loads = [0.0] * ranks

    def price(row: int, paid: set[int]) -> float:
        return sum(prices[run] for run in runs[row] - paid) + own[row]

    for row in sorted(range(len(rows)), key=lambda row: -price(row, set())):
        load, rank = min((loads[r] + price(row, held[r]), r) for r in range(ranks))
        loads[rank] = load
        shares[rank].append(row)
        held[rank] |= runs[row]
    return shares


def packed_batches(groups: Iterable[Group], limit: MicroBatchLimit) -> Batches:
    """In the tree's order, so that sequences which share the most come together."""
    bins: list[_Bin] = []
    for group in sorted(groups, key=lambda group: (not group.long, list(group.runs))):
        if not (bins and bins[-1].takes(group, limit)):
            bins.append(_Bin())
        bins[-1].add(group)
    return [held.sequences for held in bins]


def padded_batches(groups: Iterable[Group], limit: MicroBatchLimit) -> Batches:
    """Sequences of like length go together."""
    return _padded(groups, limit, MOST_PADDING)[0]


def fewest_packed_batches(shares: list[list[Group]], limit: MicroBatchLimit) -> list[Batches]:
    """Each rank's, from its own share; or from new shares, with less in common, if that saves a pass."""
    own = [packed_batches(share, limit) for share in shares]
    passes, ranks = max(map(len, own)), len(shares)
    if passes <= 1:
        return own
    longest_first = sorted((group for share in shares for group in share), key=lambda g: -g.width)

    def filled(least: int) -> list[_Bin]:
        """Spread evenly over that many; or, with none, each into the first that has room."""
        bins = [_Bin() for _ in range(least)]
        for group in longest_first:
            roomy = (held for held in bins if held.takes(group, limit))
            if least:
                chosen = min(roomy, key=lambda held: held.tokens_with(group), default=None)
            else:
                chosen = next(roomy, None)
            if chosen is None:
                bins.append(chosen := _Bin())
            chosen.add(group)
        return [held for held in bins if held.sequences]

    tight = filled(0)
    if (room := _whole_passes(len(tight), ranks)) >= passes * ranks:
        return own
    even = filled(room)
    bins = sorted(even if len(even) <= room else tight, key=lambda held: -held.tokens)
    return [[held.sequences for held in bins[rank::ranks]] for rank in range(ranks)]


def fewest_padded_batches(shares: list[list[Group]], limit: MicroBatchLimit) -> list[Batches]:
    """Each rank's, from new shares, in the fewest passes that the limit allows.

    The ranks wait for each other at every pass. So within that count the largest batch is made as
    small as it can be, and batches of like size run together.
    """
    groups, ranks = [group for share in shares for group in share], len(shares)

    def filled(tokens: int | None) -> tuple[Batches, list[int]]:
        return _padded(groups, MicroBatchLimit(limit.sequences, tokens), most_padding=1)

    batches, slots = filled(limit.tokens)
    room, sizes = _whole_passes(len(batches), ranks), range(1, limit.tokens or max([0, *slots]))
    batches, slots = filled(1 + bisect_left(sizes, True, key=lambda n: len(filled(n)[0]) <= room))
    batches = [batches[place] for place in sorted(range(len(slots)), key=lambda i: -slots[i])]
    return [batches[rank::ranks] for rank in range(ranks)]


def _padded(
    groups: Iterable[Group], limit: MicroBatchLimit, most_padding: float
) -> tuple[Batches, list[int]]:
    """Filled from the widest group down. With them, the slots of each."""
    batches: Batches = []
    widest: list[Group] = []
    tokens = 0
    for group in sorted(groups, key=lambda group: (not group.long, -group.width)):
        fits, own = False, group.width * len(group.sequences)
        if batches and widest[-1].long == group.long:
            count = len(batches[-1]) + len(group.sequences)
            slots = count * widest[-1].width
            fits = _within(limit, count, slots) and slots - tokens - own <= most_padding * slots
        if not fits:
            batches.append([])
            widest.append(group)
            tokens = 0
        batches[-1] += group.sequences
        tokens += own
    return batches, [len(batch) * first.width for batch, first in zip(batches, widest, strict=True)]


@dataclass
class _Bin:
    """A packed micro-batch as it fills."""

    sequences: list[int] = field(default_factory=list)
    runs: set[int] = field(default_factory=set)
    tokens: float = 0.0
    long: bool = False

    def tokens_with(self, group: Group) -> float:
        computed = sum(length for run, length in group.runs.items() if run not in self.runs)
        return self.tokens + computed + SHARED_MEMORY * (group.tokens - computed)

    def takes(self, group: Group, limit: MicroBatchLimit) -> bool:
        count = len(self.sequences) + len(group.sequences)
        return not self.sequences or (
            self.long == group.long and _within(limit, count, self.tokens_with(group))
        )

    def add(self, group: Group) -> None:
        self.tokens, self.long = self.tokens_with(group), group.long
        self.sequences += group.sequences
        self.runs.update(group.runs)


def _whole_passes(batches: int, ranks: int) -> int:
    return batches + -batches % ranks


def _within(limit: MicroBatchLimit, sequences: int, tokens: float) -> bool:
    return sequences <= (limit.sequences or sequences) and tokens <= (limit.tokens or tokens)
