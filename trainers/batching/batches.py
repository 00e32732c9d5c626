"""Turns sequences into the tensors of one micro-batch, packed or padded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch

from trainers.batching.load_balancing import (
    Batches,
    Costs,
    deal,
    fewest_packed_batches,
    fewest_padded_batches,
    packed_batches,
    padded_batches,
)
from trainers.batching.order import MicroBatchLimit
from trainers.batching.prefixes import PrefixTree
from trainers.batching.tokens import TokenFile, TokenSequence
from trainers.distributed.ranks import Ranks


# Not a dataclass: DDP and FSDP walk into those and copy them.
class Batch:
    """Packed: one row that holds runs of tokens end to end. Padded: a row each, padded at its end.

    A run is a whole sequence; or, if `shared`, a piece of one, which stands once for all that share it.
    """

    def __init__(
        self,
        sequences: Sequence[TokenSequence],
        device: torch.device,
        *,
        packed: bool,
        shared: bool = False,
        filler: bool = False,
        least_width: int = 0,
    ) -> None:
        put = partial(_put, device)
        self.filler = filler
        """Run only to keep the collectives in step; it counts for nothing."""
        self.lengths = [len(sequence) for sequence in sequences]
        tree = _tree(sequences, shared)
        longest = max(least_width, *self.lengths)
        edges = np.cumsum([0, *(len(run) if packed else longest for run in tree.runs)])
        self.runs, self.edges = tree.runs, edges.tolist()
        slots = np.concatenate([self._slots_of(path) for path in tree.paths])
        input_ids = np.concatenate([sequence.input_ids for sequence in sequences])
        grid = np.zeros((1, edges[-1]) if packed else (len(sequences), longest), dtype=np.int64)
        grid.flat[slots] = input_ids
        self.input_ids = put(grid)

        # These three count each sequence's tokens, shared or not.
        self.bounds = put(np.cumsum([0, *self.lengths]), torch.int32)
        self.real_slots = put(slots)
        self.owners = put(np.repeat(np.arange(len(sequences)), self.lengths))
        labelled = np.flatnonzero(np.concatenate([sequence.labelled for sequence in sequences]))
        # The token before a labelled one predicts it.
        self.scored_slots = put(slots[labelled - 1])
        self.targets = put(input_ids[labelled])

        positions = np.concatenate([np.arange(run.start, run.end) for run in tree.runs])
        self.position_ids = put(positions[None]) if packed else None
        self.run_bounds = put(edges, torch.int32)
        self.key_bounds = put(np.cumsum([0, *(run.end for run in tree.runs)]), torch.int32)

    @cached_property
    def key_slots(self) -> torch.Tensor | None:
        """For each run in turn, its ancestors' slots and its own. None if no run has ancestors."""
        if not any(run.ancestors for run in self.runs):
            return None
        keys = [self._slots_of([*run.ancestors, own]) for own, run in enumerate(self.runs)]
        return _put(self.input_ids.device, np.concatenate(keys))

    def _slots_of(self, runs: Sequence[int]) -> np.ndarray:
        return np.concatenate([self.edges[run] + np.arange(len(self.runs[run])) for run in runs])


@dataclass(frozen=True)
class Dealer:
    ranks: Ranks
    limit: MicroBatchLimit
    packed: bool
    lockstep: bool
    """Every forward is a collective, so all ranks must run equally many."""
    multiple: int = 1
    """An interleaved pipeline takes its batches in rounds of this many."""
    least_width: int = 0
    """Of a padded batch."""
    shared: bool = False
    costs: Costs = field(default_factory=Costs)
    long_from: int | None = None
    """Sequences over this length change the rotary embedding of their whole batch, so go apart."""
    fewest_passes: bool = False
    """A pass costs more than any padding or sharing that it could save."""

    def batches(self, file: TokenFile, indices: Sequence[int]) -> Iterator["DealtBatch"]:
        """This rank's share of these sequences: at least one batch, a filler if need be."""
        sequences = [file.sequence(index).head(file.lengths[index]) for index in indices]
        hands = self._hands(sequences, file.labelled_counts[list(indices)].tolist())
        mine = hands[self.ranks.rank]
        count = max(1, *map(len, hands if self.lockstep else [mine]))
        count += -count % self.multiple
        for turn in range(count):
            chosen = mine[turn] if turn < len(mine) else []
            batch = Batch(
                [sequences[i] for i in chosen] or [_filler(file)],
                self.ranks.device,
                packed=self.packed,
                shared=self.shared,
                filler=not chosen,
                least_width=self.least_width,
            )
            rows = int(file.starts_row[[indices[i] for i in chosen]].sum())
            yield DealtBatch(batch, rows, turn == count - 1)

    def _hands(self, sequences: list[TokenSequence], labelled: list[int]) -> list[Batches]:
        """Every rank's batches."""
        widths = [max(len(sequence), self.least_width) for sequence in sequences]
        long = {i for i, row in enumerate(sequences) if len(row) > (self.long_from or len(row))}
        if self.fewest_passes and not self.packed:
            return fewest_padded_batches(widths, long, self.ranks.size, self.limit)
        tree = _tree(sequences, self.shared)

        def batches_of(hand: list[int]) -> Batches:
            if self.packed:
                return packed_batches(hand, tree, self.limit)
            return padded_batches(hand, widths, self.limit)

        hands = [
            batches_of([i for i in hand if i in long])
            + batches_of([i for i in hand if i not in long])
            for hand in deal(tree, labelled, self.ranks.size, self.costs)
        ]
        return fewest_packed_batches(hands, long, tree, self.limit) if self.fewest_passes else hands


@dataclass(frozen=True)
class DealtBatch:
    batch: Batch
    rows: int
    last: bool


def _put(device: torch.device, array: np.ndarray, dtype: torch.dtype = torch.long) -> torch.Tensor:
    tensor = torch.tensor(array, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _tree(sequences: Sequence[TokenSequence], shared: bool) -> PrefixTree:
    if shared:
        return PrefixTree.of([sequence.input_ids for sequence in sequences])
    return PrefixTree.unshared([len(sequence) for sequence in sequences])


def _filler(file: TokenFile) -> TokenSequence:
    return TokenSequence(file.sequence(0).input_ids[:2], np.array([False, True]))
