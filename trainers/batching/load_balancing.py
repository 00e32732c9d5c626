"""Which rank takes which sequences of a step, and in which micro-batches. Pure."""

from bisect import bisect_left
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from trainers.batching.order import MicroBatchLimit
from trainers.batching.prefixes import PrefixTree, Run

MOST_PADDING = 0.25
# A token that is shared is not computed again, but each run below it holds its keys and values.
SHARED_MEMORY = 1 / 4

Batches = list[list[int]]


@dataclass(frozen=True)
class Costs:
    """In multiples of one token's way through the linear layers."""

    attended: float = 0.0
    """Each earlier token that it attends to."""
    labelled: float = 0.0
    """Its logits."""

    @classmethod
    def of(cls, width: int, layers: int, vocabulary: int) -> "Costs":
        """A layer has about 12 x width x width weights in use, in dense models and mixtures alike."""
        return cls(1 / (3.5 * width), vocabulary / (12 * width * layers))

    def of_run(self, run: Run) -> float:
        return len(run) * (1 + self.attended * (run.start + run.end) / 2)


def deal(tree: PrefixTree, labelled: Sequence[int], ranks: int, costs: Costs) -> list[list[int]]:
    """The dearest first, each to the rank that would then end soonest. A rank pays for a run once."""
    prices = [costs.of_run(run) for run in tree.runs]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    held: list[set[int]] = [set() for _ in range(ranks)]
    loads = [0.0] * ranks

    def price(index: int, paid: set[int]) -> float:
        unpaid = sum(prices[run] for run in tree.paths[index] if run not in paid)
        return unpaid + costs.labelled * labelled[index]

    for index in sorted(range(len(tree.paths)), key=lambda i: -price(i, set())):
        load, rank = min((loads[r] + price(index, held[r]), r) for r in range(ranks))
        loads[rank] = load
        hands[rank].append(index)
        held[rank].update(tree.paths[index])
    return hands


def packed_batches(hand: list[int], tree: PrefixTree, limit: MicroBatchLimit) -> Batches:
    """In the tree's order, so that sequences which share the most come together."""
    batches: Batches = []
    held: set[int] = set()
    tokens = 0.0
    for index in sorted(hand, key=tree.paths.__getitem__):
        path = tree.paths[index]
        tokens += _added_tokens(tree, path, held)
        if not batches or not _within(limit, len(batches[-1]) + 1, tokens):
            batches.append([])
            held, tokens = set(), tree.runs[path[-1]].end
        batches[-1].append(index)
        held.update(path)
    return batches


def padded_batches(hand: list[int], lengths: Sequence[int], limit: MicroBatchLimit) -> Batches:
    """In groups of like length."""
    batches: Batches = []
    tokens = 0
    for index in sorted(hand, key=lambda i: -lengths[i]):
        tokens += lengths[index]
        count = len(batches[-1]) + 1 if batches else 0
        slots = count * lengths[batches[-1][0]] if batches else 0
        if not (
            batches and _within(limit, count, slots) and slots - tokens <= MOST_PADDING * slots
        ):
            batches.append([])
            tokens = lengths[index]
        batches[-1].append(index)
    return batches


def fewest_packed_batches(
    hands: list[Batches], long: Container[int], tree: PrefixTree, limit: MicroBatchLimit
) -> list[Batches]:
    """These hands; or new ones, which share less, if that saves a pass. `long` sequences go apart."""
    passes, ranks = max(map(len, hands)), len(hands)
    if passes <= 1:
        return hands
    longest_first = sorted(range(len(tree.paths)), key=lambda i: -tree.runs[tree.paths[i][-1]].end)

    def filled(least: int) -> list[_Bin]:
        """Spread evenly over that many; or, with none, each into the first that has room."""
        bins = [_Bin() for _ in range(least)]
        for index in longest_first:
            path = tree.paths[index]
            offers = (
                (tokens, place)
                for place, held in enumerate(bins)
                if not held.sequences or (held.sequences[0] in long) == (index in long)
                for tokens in [held.tokens + _added_tokens(tree, path, held.runs)]
                if not held.sequences or _within(limit, len(held.sequences) + 1, tokens)
            )
            if (offer := min(offers, default=None) if least else next(offers, None)) is None:
                offer = (tree.runs[path[-1]].end, len(bins))
                bins.append(_Bin())
            chosen = bins[offer[1]]
            chosen.sequences.append(index)
            chosen.runs.update(path)
            chosen.tokens = offer[0]
        return [held for held in bins if held.sequences]

    tight = filled(0)
    if (room := _whole_passes(len(tight), ranks)) >= passes * ranks:
        return hands
    even = filled(room)
    bins = sorted(even if len(even) <= room else tight, key=lambda held: -held.tokens)
    return [[held.sequences for held in bins[rank::ranks]] for rank in range(ranks)]


def fewest_padded_batches(
    lengths: Sequence[int], long: Container[int], ranks: int, limit: MicroBatchLimit
) -> list[Batches]:
    """Each rank's, in the fewest passes that the limit allows. `long` sequences go apart.

    The ranks wait for each other at every pass. So within that count the largest batch is made as
    small as it can be, and batches of like size run together.
    """
    longest_first = sorted(range(len(lengths)), key=lambda i: (i not in long, -lengths[i]))

    def filled(tokens: int | None) -> Batches:
        bound = MicroBatchLimit(limit.sequences, tokens)
        batches: Batches = []
        batch: list[int] = []
        for index in longest_first:
            alike, count = batch and (batch[0] in long) == (index in long), len(batch) + 1
            if not (alike and _within(bound, count, count * lengths[batch[0]])):
                batches.append(batch := [])
            batch.append(index)
        return batches

    room = _whole_passes(len(filled(limit.tokens)), ranks)
    sizes = range(1, limit.tokens or len(lengths) * max(lengths, default=0))
    batches = filled(1 + bisect_left(sizes, True, key=lambda size: len(filled(size)) <= room))
    batches.sort(key=lambda batch: -len(batch) * lengths[batch[0]])
    return [batches[rank::ranks] for rank in range(ranks)]


@dataclass
class _Bin:
    sequences: list[int] = field(default_factory=list)
    runs: set[int] = field(default_factory=set)
    tokens: float = 0.0


def _whole_passes(batches: int, ranks: int) -> int:
    return batches + -batches % ranks


def _added_tokens(tree: PrefixTree, path: Sequence[int], held: set[int]) -> float:
    return sum(len(tree.runs[run]) * (SHARED_MEMORY if run in held else 1) for run in path)


def _within(limit: MicroBatchLimit, sequences: int, tokens: float) -> bool:
    return sequences <= (limit.sequences or sequences) and tokens <= (limit.tokens or tokens)
