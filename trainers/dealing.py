"""Which rank takes which sequences of a step, and in which micro-batches. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainers.order import MicroBatchLimit
from trainers.prefixes import PrefixTree, Run

MOST_PADDING = 0.25
# A token that is shared is not computed again, but each run below it holds its keys and values.
SHARED_MEMORY = 1 / 4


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


def packed_batches(hand: list[int], tree: PrefixTree, limit: MicroBatchLimit) -> list[list[int]]:
    """In the tree's order, so that sequences which share the most come together."""
    batches: list[list[int]] = []
    held: set[int] = set()
    tokens = 0.0
    for index in sorted(hand, key=tree.paths.__getitem__):
        path = tree.paths[index]
        tokens += sum(len(tree.runs[run]) * (SHARED_MEMORY if run in held else 1) for run in path)
        if not batches or not _within(limit, len(batches[-1]) + 1, tokens):
            batches.append([])
            held, tokens = set(), tree.runs[path[-1]].end
        batches[-1].append(index)
        held.update(path)
    return batches


def padded_batches(
    hand: list[int], lengths: Sequence[int], limit: MicroBatchLimit
) -> list[list[int]]:
    """In groups of like length."""
    batches: list[list[int]] = []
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


def _within(limit: MicroBatchLimit, sequences: int, tokens: float) -> bool:
    return sequences <= (limit.sequences or sequences) and tokens <= (limit.tokens or tokens)
