"""Turns sequences into the tensors of one micro-batch, packed or padded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np
import torch

from trainers.batching.load_balancing import (
    Batches,
    Costs,
    Group,
    balance,
    fewest_packed_batches,
    fewest_padded_batches,
    packed_batches,
    padded_batches,
)
from trainers.batching.prefixes import PrefixTree
from trainers.batching.tokens import TokenFile, TokenSequence
from trainers.distributed.context_parallel import Stretches
from trainers.distributed.mesh import ALONE, Axis
from trainers.distributed.ranks import Ranks
from trainers.job import MicroBatchLimit


# Not a dataclass: DDP and FSDP walk into those and copy them.
class Batch:
    """Packed: one row that holds runs of tokens end to end. Padded: a row each, padded at its end.

    A run is a whole sequence. If `shared`, it is a piece that stands once for all the sequences that
    share it. Adapters that share a pass each get a copy of the batch, so no run is shared between two.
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
        cp: Axis = ALONE,
    ) -> None:
        put = partial(put_on, device)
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
        self.stretches = Stretches(cp, grid.shape[1])

        # These count each sequence's tokens, shared or not. The slots are those of this rank's stretch.
        self.bounds = put(np.cumsum([0, *self.lengths]), torch.int32)
        here, own_slots = self._in_stretch(slots)
        self.real_slots = put(own_slots)
        self.owners = put(np.repeat(np.arange(len(sequences)), self.lengths)[here])
        labelled = np.flatnonzero(np.concatenate([sequence.labelled for sequence in sequences]))
        self.targets = put(input_ids[labelled])
        # The token before a labelled one predicts it.
        here, own_slots = self._in_stretch(slots[labelled - 1])
        self.scored_slots = put(own_slots)
        self.scored_targets = put(here) if cp.size > 1 else None
        """Which of the targets those slots predict, unless it is all of them."""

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
        return put_on(self.input_ids.device, np.concatenate(keys))

    def _in_stretch(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these slots this rank holds, and where it holds them."""
        stretches = self.stretches
        row, column = np.divmod(slots, stretches.tokens)
        holder, column = np.divmod(column, stretches.width)
        here = np.flatnonzero(holder == stretches.axis.rank)
        return here, (row * stretches.width + column)[here]

    def _slots_of(self, runs: Sequence[int]) -> np.ndarray:
        return np.concatenate([self.edges[run] + np.arange(len(self.runs[run])) for run in runs])


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    file: TokenFile
    indices: list[int]
    """Of the batch's sequences in the file."""
    last: bool

    @property
    def rows(self) -> int:
        """Those that begin here."""
        return int(self.file.starts_row[self.indices].sum())


@dataclass(frozen=True)
class Batcher:
    """Makes micro-batches. Each row goes to one data-parallel rank."""

    ranks: Ranks
    limit: MicroBatchLimit
    packed: bool
    lockstep: bool
    """Every forward is a collective, so all ranks must run equally many."""
    whole_rows: bool = False
    """A row's sequences stand together in one micro-batch, even if they exceed the limit."""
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

    def batches(self, file: TokenFile, rows: Sequence[int]) -> Iterator[MicroBatch]:
        """This rank's share of these rows: at least one batch, a filler if need be."""
        indices = file.sequences_in(rows)
        sequences = [file.sequence(index).head(file.lengths[index]) for index in indices]
        edges = accumulate((len(file.sequences_of(row)) for row in rows), initial=0)
        places = [range(*bounds) for bounds in pairwise(edges)]
        shares = self._shares(places, sequences, file.labelled_counts[indices].tolist())
        mine = shares[self.ranks.dp.rank]
        count = max(1, *map(len, shares if self.lockstep else [mine]))
        count += -count % self.multiple
        for turn in range(count):
            chosen = mine[turn] if turn < len(mine) else []
            members = [sequences[i] for i in chosen] or [_filler(file)]
            batch = Batch(
                members,
                self.ranks.device,
                packed=self.packed,
                shared=self.shared,
                filler=not chosen,
                least_width=self.least_width,
                cp=self.ranks.cp,
            )
            yield MicroBatch(batch, file, [indices[i] for i in chosen], turn == count - 1)

    def _shares(
        self, rows: list[range], sequences: list[TokenSequence], labelled: list[int]
    ) -> list[Batches]:
        """Every rank's batches."""
        tree, limit, costs = _tree(sequences, self.shared), self.limit, self.costs
        group_of = partial(Group.of, tree, least_width=self.least_width, long_from=self.long_from)
        groups = [
            [group_of(row)] if self.whole_rows else [group_of([i]) for i in row] for row in rows
        ]
        divided = any(len(parts) > 1 for parts in groups)
        if self.fewest_passes and divided and limit.sequences:
            # The number of a rank's sequences then decides its passes, so it outweighs their length.
            costs = replace(costs, sequence=sum(map(len, sequences)))
        shares = [
            [group for row in share for group in groups[row]]
            for share in balance(rows, tree, labelled, self.ranks.dp.size, costs)
        ]
        if not self.fewest_passes:
            fill = packed_batches if self.packed else padded_batches
            return [fill(share, limit) for share in shares]
        fewest = fewest_packed_batches if self.packed else fewest_padded_batches
        # Given several shares it moves groups between them, which would tear a divided row.
        return [fewest([share], limit)[0] for share in shares] if divided else fewest(shares, limit)


def put_on(
    device: torch.device, array: np.ndarray, dtype: torch.dtype = torch.long
) -> torch.Tensor:
    """Without waiting for the device."""
    tensor = torch.tensor(array, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _tree(sequences: Sequence[TokenSequence], shared: bool) -> PrefixTree:
    if shared:
        return PrefixTree.of([sequence.input_ids for sequence in sequences])
    return PrefixTree.unshared([len(sequence) for sequence in sequences])


def _filler(file: TokenFile) -> TokenSequence:
    return TokenSequence(file.sequence(0).input_ids[:2], np.array([False, True]))
