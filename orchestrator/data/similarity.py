"""Finds prompts that are nearly the same, by the pairs of neighbouring words that they share.

MinHash proposes candidates in one pass over the training rows, and each is then compared exactly.
Pairs that many training prompts hold, such as a fixed instruction's, prove nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

# Of the two prompts' word pairs, the share that the other prompt has too.
NEAR = 0.8
COMMON_SHARE, FEWEST_COMMON, SAMPLE_ROWS = 0.1, 8, 4000
# At NEAR, two prompts agree in a whole band with a chance of 99.5%.
BANDS, BAND = 24, 4
FEWEST_AGREEING = BANDS * BAND // 2
FACTORS = np.random.RandomState(0).randint(2**31, size=BANDS * BAND, dtype=np.uint32) * 2 + 1


@dataclass(frozen=True)
class Pairs:
    """Hashes of word pairs, and the row of each, in order of rows."""

    hashes: np.ndarray
    owners: np.ndarray
    rows: int

    @classmethod
    def of(cls, words: Any) -> "Pairs":
        """From an Arrow array with a list of hashed words for each row."""
        flat = words.flatten().to_numpy()
        owners = np.repeat(np.arange(len(words)), words.value_lengths().to_numpy())
        mixed = flat[:-1] * np.uint32(0x9E3779B1) + flat[1:]
        within = owners[:-1] == owners[1:]
        return cls((mixed ^ (mixed >> 15))[within], owners[1:][within], len(words))

    def set_of(self, row: int) -> set[int]:
        return set(self.hashes[slice(*np.searchsorted(self.owners, [row, row + 1]))].tolist())

    def signatures(self, common: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have pairs of their own, and a signature for each."""
        own = ~np.isin(self.hashes, common)
        hashes = self.hashes[own]
        rows, starts = np.unique(self.owners[own], return_index=True)
        return rows, np.stack([np.minimum.reduceat(hashes * f, starts) for f in FACTORS], axis=1)


def near_duplicates(
    held: Any, train: Callable[[], Iterable[Any]], train_rows: int
) -> dict[int, int]:
    """For rows of `held`, one row that each nearly repeats. `train` gives its words in batches."""
    common = _common_pairs(train(), train_rows)
    usual = set(common.tolist())
    ours = Pairs.of(held)
    rows, signatures = ours.signatures(common)
    keys = _band_keys(signatures)
    found: dict[int, int] = {}
    waiting, first = np.ones(len(rows), dtype=bool), 0
    for words in train():
        theirs = Pairs.of(words)
        their_rows, their_signatures = theirs.signatures(common)
        if len(their_rows) and waiting.any():
            for index, other in _candidates(signatures, keys, waiting, their_signatures):
                a, b = ours.set_of(rows[index]), theirs.set_of(their_rows[other])
                if _is_near(a, b) and _is_near(a - usual, b - usual):
                    found[int(rows[index])] = first + int(their_rows[other])
                    waiting[index] = False
        first += len(words)
    return found


def _is_near(a: set[int], b: set[int]) -> bool:
    return 2 * len(a & b) >= NEAR * (len(a) + len(b))


def _common_pairs(train: Iterable[Any], rows: int) -> np.ndarray:
    stride, sample, sampled = max(1, rows // SAMPLE_ROWS), [], 0
    for words in train:
        pairs = Pairs.of(words.take(np.arange(0, len(words), stride)))
        once_a_row = np.unique(pairs.owners << 32 | pairs.hashes)
        sample.append(once_a_row.astype(np.uint32))
        sampled += pairs.rows
    hashes, holders = np.unique(np.concatenate(sample), return_counts=True)
    return hashes[holders >= max(FEWEST_COMMON, COMMON_SHARE * sampled)]


def _band_keys(signatures: np.ndarray) -> np.ndarray:
    bands = signatures.reshape(len(signatures), BANDS, BAND).astype(np.uint64)
    return (bands * FACTORS[:BAND]).sum(axis=2).T


def _candidates(
    signatures: np.ndarray, keys: np.ndarray, waiting: np.ndarray, others: np.ndarray
) -> Iterable[tuple[int, int]]:
    """For each waiting signature, the likest of the others that agree with it in a band."""
    best, agreeing = np.zeros((2, len(signatures)), dtype=np.int64)
    for ours, theirs in zip(keys, _band_keys(others), strict=True):
        order = theirs.argsort(kind="stable")
        nearest = order[np.searchsorted(theirs[order], ours).clip(max=len(order) - 1)]
        hits = np.flatnonzero((theirs[nearest] == ours) & waiting)
        same = (signatures[hits] == others[nearest[hits]]).sum(axis=1)
        better = same > agreeing[hits]
        best[hits[better]], agreeing[hits[better]] = nearest[hits[better]], same[better]
    likely = np.flatnonzero(agreeing >= FEWEST_AGREEING)
    return zip(likely.tolist(), best[likely].tolist(), strict=True)
