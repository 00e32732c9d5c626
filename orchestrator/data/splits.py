"""Tokenizes the files of one split, or divides one split in two."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.blind.answers import json_object_of
from orchestrator.config.data_section import DataSection
from orchestrator.data import cache
from orchestrator.data.conversations import Conversation, conversation_of
from orchestrator.data.reading import BadRow, read_records
from orchestrator.data.template import ChatTemplate
from orchestrator.data.token_writer import Counts, TokenWriter
from orchestrator.errors import InputError
from trainers.order import shuffled
from trainers.tokens import TokenFile, TokenSequence

MOST_PROBLEMS_KEPT, MOST_PROBLEMS_SHOWN, MOST_FIELDS = 1000, 10, 1000
MOST_HELD_OUT = 1000
# Epochs draw from streams 0, 1, 2 and so on.
HOLD_OUT_STREAM = 2**32 - 1
PUBLIC_COUNTS = (
    "rows", "kept", "tokens", "labelled_tokens", "token_sha256",
    "truncated", "dropped", "bad", "split_by_turn", "longest",
)  # fmt: skip


@dataclass(frozen=True)
class Split:
    name: str
    files: dict[Path, str]
    """With the SHA-256 of each."""
    sources: list[Path]
    key: str
    tokens: Path
    counts: Counts
    held_out: bool = False

    def problems(self) -> list[str]:
        return [
            f"{self.sources[file]}:{line}: {cause}" for file, line, cause in self.counts.problems
        ]

    def listed_problems(self) -> str:
        shown = self.problems()[:MOST_PROBLEMS_SHOWN]
        more = [f"... and {self.counts.bad - len(shown):,} more"] * (self.counts.bad > len(shown))
        return "\n".join(shown + more)

    def locate(self, row: int) -> str:
        file, line = TokenFile(self.tokens).origin(row)
        return f"{self.sources[file]}:{line}"

    def summary(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.counts, name) for name in PUBLIC_COUNTS},
            "held_out": self.held_out,
            "problems": self.problems(),
            "files": [{"path": str(path), "sha256": digest} for path, digest in self.files.items()],
            "input_sha256": self.key,
        }


def prepare_split(
    name: str, sources: list[Path], data: DataSection, template: ChatTemplate, positions: int | None
) -> Split:
    """Test prompts are never cut, so for them only the model's `positions` is a limit."""
    files = {path: _checked_sha256(name, path) for path in sources}
    for_test = name == "test"
    limits = ["test", positions] if for_test else [data.max_length, data.overlong]
    key = cache.key_of([files[path] for path in sources], template.fingerprint, limits)

    def sequences_of(conversation: Conversation, counts: Counts) -> list[TokenSequence]:
        if not for_test:
            return _fitted(template.training_sequences(conversation), data, counts)
        sequence = template.test_sequence(conversation)
        return [] if positions and len(sequence.prompt()) >= positions else [sequence]

    def build(path: Path) -> Counts:
        counts = Counts()
        with closing(TokenWriter(path, counts)) as writer:
            for file, source in enumerate(sources):
                for line, record in read_records(source):
                    counts.rows += 1
                    try:
                        conversation = conversation_of(record, for_test=for_test)
                        sequences = sequences_of(conversation, counts)
                    except BadRow as problem:
                        counts.bad += 1
                        if len(counts.problems) < MOST_PROBLEMS_KEPT:
                            counts.problems.append((file, line, str(problem)))
                        continue
                    if sequences:
                        writer.add_row(file, line, sequences)
                        _note_answers(conversation, counts)
                    else:
                        counts.dropped += 1
        return counts

    split = Split(name, files, sources, key, *cache.cached(key, build))
    _check_usable(split, data)
    return split


def hold_out(whole: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Training and validation rows. Bad, dropped and truncated rows stay in training's counts."""
    rows = whole.counts.kept
    if rows < 2:
        raise InputError(
            "data.train: one row is too few to hold any out. Add rows, or give data.validation."
        )
    count = min(max(1, round(rows * fraction)), MOST_HELD_OUT, rows - 1)
    held = np.zeros(rows, dtype=bool)
    held[shuffled(rows, seed, HOLD_OUT_STREAM)[:count]] = True

    def part(name: str, chosen: np.ndarray, counts: Counts) -> Split:
        def build(path: Path) -> Counts:
            source = TokenFile(whole.tokens)
            with closing(TokenWriter(path, counts)) as writer:
                for row in np.flatnonzero(chosen).tolist():
                    writer.add_row(
                        *source.origin(row), [source.sequence(i) for i in source.sequences_of(row)]
                    )
            return counts

        key = cache.key_of(whole.key, name, count, seed)
        return Split(
            name, whole.files, whole.sources, key, *cache.cached(key, build), name != "train"
        )

    written = dict.fromkeys(("kept", "tokens", "labelled_tokens", "split_by_turn", "longest"), 0)
    remaining = replace(whole.counts, rows=whole.counts.rows - count, **written)  # type: ignore[arg-type]
    return part("train", ~held, remaining), part("validation", held, Counts(rows=count))


def _checked_sha256(name: str, path: Path) -> str:
    try:
        return cache.file_sha256(path)
    except InputError as error:
        raise InputError(
            f"data.{name}: {error} Relative paths start from the config's folder."
        ) from None


def _fitted(
    sequences: list[TokenSequence], data: DataSection, counts: Counts
) -> list[TokenSequence]:
    if all(len(sequence) <= data.max_length for sequence in sequences):
        return sequences
    if data.overlong == "drop":
        return []
    heads = [
        head for sequence in sequences if (head := sequence.head(data.max_length)).labelled.any()
    ]
    counts.truncated += bool(heads)
    return heads


def _note_answers(conversation: Conversation, counts: Counts) -> None:
    answers = [message for message in conversation.messages if message["role"] == "assistant"]
    counts.empty_answers += any(
        not a["content"].strip() and not a.get("tool_calls") for a in answers
    )
    if answers and (fields := json_object_of(answers[-1]["content"])) is not None:
        counts.json_answers += 1
        for name in fields:
            if name in counts.answer_fields or len(counts.answer_fields) < MOST_FIELDS:
                counts.answer_fields[name] += 1


def _check_usable(split: Split, data: DataSection) -> None:
    counts, key = split.counts, f"data.{split.name}"
    if counts.bad and (not data.skip_bad_rows or counts.bad == counts.rows):
        skip = (
            ""
            if counts.bad == counts.rows
            else ", or set data.skip_bad_rows=true to go on without them"
        )
        raise InputError(
            f"{key}: {counts.bad:,} of {counts.rows:,} rows are bad. Mend them{skip}.\n{split.listed_problems()}"
        )
    if counts.rows == 0:
        raise InputError(f"{key}: {split.sources[0]} holds no rows.")
    if counts.kept == 0:
        if split.name == "test":
            raise InputError(f"{key}: every prompt is longer than the model can read.")
        raise InputError(
            f"{key}: no row's answer fits in data.max_length={data.max_length}. Raise it."
        )
