"""The prepared-token file: an Arrow table with one record for each sequence.

A row is one sequence, unless its template rewrites earlier turns; then it is several, in order.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainers.job import TrainJob

FORMAT = 1
SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("file", pa.int32()),
        ("line", pa.int64()),
        ("input_ids", pa.list_(pa.int32())),
        ("labelled", pa.list_(pa.uint8())),
        # Tokens up to the last label. Those after it cannot affect the loss.
        ("scored_length", pa.int32()),
        ("labelled_count", pa.int32()),
    ],
    metadata={"format": str(FORMAT)},
)


@dataclass(frozen=True)
class TokenSequence:
    input_ids: np.ndarray
    labelled: np.ndarray

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def scored_length(self) -> int:
        positions = np.flatnonzero(self.labelled)
        return int(positions[-1]) + 1 if len(positions) else 0

    def head(self, length: int) -> "TokenSequence":
        return TokenSequence(self.input_ids[:length], self.labelled[:length])

    def prompt(self) -> np.ndarray:
        """The tokens before the first label."""
        return self.input_ids[: self.labelled.argmax()] if self.labelled.any() else self.input_ids


class TokenFile:
    """Memory-mapped, so the workers of a node share one copy."""

    def __init__(self, path: Path, *, with_prompts: bool = False) -> None:
        """If `with_prompts`, every token but a sequence's first is labelled."""
        self.path, self._with_prompts = path, with_prompts
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self.lengths: np.ndarray = self._table["scored_length"].to_numpy()
        self.labelled_counts: np.ndarray = self._table["labelled_count"].to_numpy()
        if with_prompts:
            chunks = self._table["input_ids"].chunks
            self.lengths = np.concatenate([chunk.value_lengths().to_numpy() for chunk in chunks])
            self.labelled_counts = self.lengths - 1
        self.starts_row: np.ndarray = np.diff(self._table["row"].to_numpy(), prepend=-1) != 0
        self.row_of: np.ndarray = self.starts_row.cumsum() - 1
        self._row_bounds = np.append(np.flatnonzero(self.starts_row), len(self._table))

    @property
    def rows(self) -> int:
        return len(self._row_bounds) - 1

    def sequences_of(self, row: int) -> range:
        return range(self._row_bounds[row], self._row_bounds[row + 1])

    def sequences_in(self, rows: Iterable[int]) -> list[int]:
        return [index for row in rows for index in self.sequences_of(row)]

    def labelled_in(self, rows: Iterable[int]) -> int:
        return int(self.labelled_counts[self.sequences_in(rows)].sum())

    def sequence(self, index: int) -> TokenSequence:
        input_ids = self._table["input_ids"][index].values.to_numpy()
        if self._with_prompts:
            return TokenSequence(input_ids, np.arange(len(input_ids)) > 0)
        return TokenSequence(
            input_ids, self._table["labelled"][index].values.to_numpy().astype(bool)
        )

    def origin(self, row: int) -> tuple[int, int]:
        """The index of the row's file among its split's files, and its line there."""
        first = self.sequences_of(row)[0]
        return self._table["file"][first].as_py(), self._table["line"][first].as_py()


def training_file(job: TrainJob) -> TokenFile:
    return TokenFile(job.train_tokens, with_prompts=job.on_prompts)
