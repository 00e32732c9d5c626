"""Turns sequences into the tensors of one micro-batch, packed or padded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trainers.order import MicroBatchLimit, deal
from trainers.ranks import Ranks
from trainers.tokens import TokenFile, TokenSequence


# Not a dataclass: DDP and FSDP walk into those and copy them.
class Batch:
    """Packed: one row that holds the sequences end to end. Padded: a row each, padded at its end."""

    def __init__(
        self,
        sequences: Sequence[TokenSequence],
        device: torch.device,
        *,
        packed: bool,
        filler: bool = False,
        least_width: int = 0,
    ) -> None:
        def put(array: np.ndarray, dtype: torch.dtype = torch.long) -> torch.Tensor:
            return torch.tensor(array, dtype=dtype).to(device, non_blocking=True)

        self.packed = packed
        self.filler = filler
        """Run only to keep the collectives in step; it counts for nothing."""
        self.lengths = [len(sequence) for sequence in sequences]
        count, longest = len(sequences), max(least_width, *self.lengths)
        bounds = np.cumsum([0, *self.lengths])
        positions = np.concatenate([np.arange(length) for length in self.lengths])
        owners = np.repeat(np.arange(count), self.lengths)
        slots = np.arange(bounds[-1]) if packed else owners * longest + positions
        input_ids = np.concatenate([sequence.input_ids for sequence in sequences])
        labelled = np.concatenate([sequence.labelled for sequence in sequences])
        grid = np.zeros((1, bounds[-1]) if packed else (count, longest), dtype=np.int64)
        grid.flat[slots] = input_ids

        self.input_ids = put(grid)
        self.position_ids = put(positions[None]) if packed else None
        self.bounds = put(bounds, torch.int32)
        self.real_slots = put(slots)
        self.owners = put(owners)
        # The token before a labelled one predicts it.
        self.scored_slots = put(slots[labelled] - 1)
        self.targets = put(input_ids[labelled])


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

    def batches(self, file: TokenFile, indices: Sequence[int]) -> Iterator["DealtBatch"]:
        """This rank's share of these sequences: at least one batch, a filler if need be."""
        lengths = file.lengths[list(indices)].tolist()
        hands = deal(lengths, self.ranks.size, self.limit, padded=not self.packed)
        mine = hands[self.ranks.rank]
        count = max(1, *map(len, hands if self.lockstep else [mine]))
        count += -count % self.multiple
        for turn in range(count):
            chosen = [indices[i] for i in mine[turn]] if turn < len(mine) else []
            sequences = [file.sequence(i).head(file.lengths[i]) for i in chosen]
            batch = Batch(
                sequences or [_filler(file)],
                self.ranks.device,
                packed=self.packed,
                filler=not sequences,
                least_width=self.least_width,
            )
            yield DealtBatch(batch, int(file.starts_row[chosen].sum()), turn == count - 1)


@dataclass(frozen=True)
class DealtBatch:
    batch: Batch
    rows: int
    last: bool


def _filler(file: TokenFile) -> TokenSequence:
    return TokenSequence(file.sequence(0).input_ids[:2], np.array([False, True]))
