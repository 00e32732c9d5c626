"""Writes a prepared-token file, and counts what goes into it."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainers.tokens import SCHEMA, TokenSequence

TOKENS_PER_BATCH = 2**21
IGNORED_LABEL = -100


@dataclass
class Counts:
    rows: int = 0
    kept: int = 0
    tokens: int = 0
    labelled_tokens: int = 0
    token_sha256: str = ""
    truncated: int = 0
    dropped: int = 0
    """Too long, or left with no label."""
    bad: int = 0
    split_by_turn: int = 0
    empty_answers: int = 0
    longest: int = 0
    longest_answer: int = 0
    highest_token: int = 0
    json_answers: int = 0
    answer_fields: dict[str, int] = field(default_factory=Counter)
    problems: list[tuple[int, int, str]] = field(default_factory=list)
    """File index, line and cause of each bad row, up to a limit."""


class TokenWriter:
    def __init__(self, path: Path, counts: Counts) -> None:
        self._writer = pa.ipc.new_file(str(path), SCHEMA)
        self._counts = counts
        self._digest = hashlib.sha256()
        self._records: list[dict[str, Any]] = []
        self._pending_tokens = 0

    def add_row(self, file: int, line: int, sequences: Sequence[TokenSequence]) -> None:
        counts = self._counts
        for sequence in sequences:
            labelled = int(sequence.labelled.sum())
            self._records.append(
                {
                    "row": counts.kept,
                    "file": file,
                    "line": line,
                    "input_ids": sequence.input_ids,
                    "labelled": sequence.labelled.view(np.uint8),
                    "scored_length": sequence.scored_length,
                    "labelled_count": labelled,
                }
            )
            labels = np.where(sequence.labelled, sequence.input_ids, IGNORED_LABEL)
            for part in ([counts.kept, len(sequence)], sequence.input_ids, labels):
                self._digest.update(np.asarray(part, dtype="<i4").tobytes())
            counts.tokens += len(sequence)
            counts.labelled_tokens += labelled
            counts.longest = max(counts.longest, len(sequence))
            counts.longest_answer = max(counts.longest_answer, _longest_run(sequence.labelled))
            counts.highest_token = max(counts.highest_token, int(sequence.input_ids.max()))
            self._pending_tokens += len(sequence)
        counts.kept += 1
        counts.split_by_turn += len(sequences) > 1
        if self._pending_tokens >= TOKENS_PER_BATCH:
            self._flush()

    def _flush(self) -> None:
        if self._records:
            self._writer.write_batch(pa.RecordBatch.from_pylist(self._records, SCHEMA))
        self._records, self._pending_tokens = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()
        self._counts.token_sha256 = self._digest.hexdigest()


def _longest_run(flags: np.ndarray) -> int:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return int((edges[1::2] - edges[::2]).max(initial=0))
