"""Writes a token file and its rows' metadata; and hashes a token file, as it is written or later."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import METADATA_FILE, TOKENS_FILE
from orchestrator.data.counts import Counts
from orchestrator.data.tokens import metadata
from trainers.batching.tokens import SCHEMA, TokenSequence

IGNORED_LABEL = -100


def token_batch(sequences: list[TokenSequence], origins: list[tuple[int, int, int]]) -> Any:
    """`origins` holds each sequence's row within the batch, its file and its line."""
    bounds = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
    ids = np.concatenate([sequence.input_ids for sequence in sequences], dtype=np.int32)
    flags = np.concatenate([sequence.labelled for sequence in sequences]).view(np.uint8)
    columns = [
        *zip(*origins, strict=True),
        pa.ListArray.from_arrays(bounds, ids),
        pa.ListArray.from_arrays(bounds, flags),
        *_label_extents(flags, bounds[:-1]),
    ]
    return pa.record_batch(columns, schema=SCHEMA)


class TokenWriter:
    """The two files get their batches in step: the nth of each holds the same rows."""

    def __init__(self, folder: Path, counts: Counts) -> None:
        self._tokens = pa.ipc.new_file(str(folder / TOKENS_FILE), SCHEMA)
        self._metadata = pa.ipc.new_file(str(folder / METADATA_FILE), metadata.SCHEMA)
        self._counts = counts
        self._digest = hashlib.sha256()

    def add(self, tokens: Any, row_metadata: Any) -> None:
        """The rows of `tokens` are numbered from 0."""
        counts = self._counts
        rows = tokens["row"].to_numpy()
        numbers = rows + counts.kept
        self._tokens.write_batch(pa.record_batch([numbers, *tokens.columns[1:]], schema=SCHEMA))
        self._metadata.write_batch(row_metadata)

        lengths, ids, flags = _flat(tokens)
        flags = flags.view(bool)
        self._digest.update(_hashed_form(numbers, lengths, ids, flags))
        counts.kept += len(row_metadata)
        counts.repeated += row_metadata["repeat"].true_count
        counts.split_by_turn += int((np.bincount(rows) > 1 + counts.paired).sum())
        counts.tokens += len(ids)
        counts.labelled_tokens += int(flags.sum())
        counts.longest = max(counts.longest, int(lengths.max()))
        counts.longest_answer = max(counts.longest_answer, _longest_run(flags, lengths))
        counts.highest_token = max(counts.highest_token, int(ids.max()))

    def close(self) -> None:
        self._tokens.close()
        self._metadata.close()
        self._counts.token_sha256 = self._digest.hexdigest()


def token_sha256(path: Path) -> str | None:
    """What `TokenWriter` counted for this file. None if it is missing, or at odds with itself."""
    digest = hashlib.sha256()
    try:
        for batch in metadata.batches_of(path):
            batch.validate(full=True)
            lengths, ids, flags = _flat(batch)
            stored = [
                batch["labelled"].value_lengths(),
                batch["scored_length"],
                batch["labelled_count"],
            ]
            derived = [lengths, *_label_extents(flags, np.cumsum(lengths) - lengths)]
            if not np.array_equal([column.to_numpy() for column in stored], derived):
                return None
            digest.update(_hashed_form(batch["row"].to_numpy(), lengths, ids, flags.view(bool)))
    except (pa.ArrowException, OSError, ValueError, LookupError):
        return None
    return digest.hexdigest()


def label_sha256(path: Path) -> str:
    """Of the labelled tokens alone: two losses can be compared if they are over the same ones."""
    digest = hashlib.sha256()
    for _, ids, flags in map(_flat, metadata.batches_of(path)):
        digest.update(ids[flags.view(bool)].tobytes())
    return digest.hexdigest()


def _flat(batch: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sequences' lengths; and their ids and flags, end to end."""
    ids, flags = batch["input_ids"], batch["labelled"]
    return ids.value_lengths().to_numpy(), ids.flatten().to_numpy(), flags.flatten().to_numpy()


def _label_extents(flags: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    """Each sequence's length up to its last label, and its number of labels."""
    ends = np.maximum.reduceat(np.arange(1, len(flags) + 1) * flags, starts)
    return [np.maximum(ends - starts, 0), np.add.reduceat(flags, starts, dtype=np.int32)]


def _hashed_form(
    rows: np.ndarray, lengths: np.ndarray, ids: np.ndarray, flags: np.ndarray
) -> bytes:
    """For each sequence: its row, its length, its ids, its labels. Batching leaves no trace."""
    before = np.cumsum(lengths) - lengths
    heads = 2 * (before + np.arange(len(rows)))
    places = np.arange(len(ids)) + np.repeat(heads + 2 - before, lengths)
    form = np.empty(2 * (len(ids) + len(rows)), dtype="<i4")
    form[heads], form[heads + 1], form[places] = rows, lengths, ids
    form[places + np.repeat(lengths, lengths)] = np.where(flags, ids, IGNORED_LABEL)
    return form.tobytes()


def _longest_run(flags: np.ndarray, lengths: np.ndarray) -> int:
    apart = np.insert(flags, np.cumsum(lengths), False)
    edges = np.flatnonzero(np.diff(apart, prepend=False))
    return int((edges[1::2] - edges[::2]).max(initial=0))
