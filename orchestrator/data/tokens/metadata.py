"""What the audit and the hold-out need of each kept row. A table of it lies beside the tokens."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pyarrow as pa

from orchestrator.data.words import split_words
from orchestrator.templates.conversation import Conversation

SCHEMA = pa.schema(
    [
        ("file", pa.int32()),
        ("line", pa.int64()),
        ("item", pa.int64()),
        # In tokens, before any truncation.
        ("length", pa.int64()),
        ("repeat", pa.bool_()),
        # Hashes: of data.group_by's value; of all before the last answer, and of the rest; of all
        # before the first answer; of the prompt without case, spacing and punctuation.
        ("group", pa.uint64()),
        ("prompt", pa.uint64()),
        ("answer", pa.uint64()),
        ("opening", pa.uint64()),
        ("wording", pa.uint64()),
        # Ever narrower hashes of how the row begins, in words alone: the user's first words, all of the
        # user's before an answer is trained, then all that comes before each trained answer.
        ("openings", pa.list_(pa.uint64())),
        # A hash of each word of the user's turns.
        ("words", pa.list_(pa.uint32())),
    ]
)
WORDS_AT_EACH_END, MOST_OPENINGS = 500, 8


class Fingerprints(NamedTuple):
    """The columns that a row's text decides."""

    prompt: int
    answer: int
    opening: int
    wording: int
    openings: list[int]
    words: list[int]


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


def fingerprints(conversation: Conversation, *, for_test: bool) -> Fingerprints:
    if conversation.text is not None:
        words, whole = split_words(conversation.text), digest(conversation.text)
        wording = digest(words or whole)
        return Fingerprints(whole, 0, whole, wording, [wording], _hashed(words))
    turns = [
        (
            turn["role"],
            turn["content"],
            turn.get("reasoning_content"),
            [call["function"] for call in turn.get("tool_calls", ())],
        )
        for turn in conversation.messages
    ]
    answers = [index for index, turn in enumerate(turns) if turn[0] == "assistant"]
    end = len(conversation.prompt) if for_test else answers[-1]
    prompt = opening = digest((turns[:end], conversation.tools))
    if answers and answers[0] < end:
        opening = digest((turns[: answers[0]], conversation.tools))
    words = split_words(" ".join(turn[1] for turn in turns[:end] if turn[0] == "user"))
    others = [turn for turn in turns[:end] if turn[0] != "user"]
    answer = digest(turns[end:]) if end < len(turns) else 0
    wording, openings = digest((words or prompt, others)), _openings(conversation, turns)
    return Fingerprints(prompt, answer, opening, wording, openings, _hashed(words))


def _openings(conversation: Conversation, turns: list[Any]) -> list[int]:
    first, asked, before = 0, 0, digest(conversation.tools)
    openings: list[int] = []
    for index, (role, content, _, calls) in enumerate(turns):
        if role == "assistant" and index not in conversation.untrained:
            openings.append(before)
            if len(openings) == MOST_OPENINGS or index == len(turns) - 1:
                break
        said = " ".join(split_words(content)) or content.strip()
        before = digest((before, role, said, calls))
        if role == "user" and not openings:
            asked = digest((asked, said))
        if role == "assistant":
            first = first or asked
    return [first or asked, asked, *openings]


def _hashed(words: list[str]) -> list[int]:
    if len(words) > 2 * WORDS_AT_EACH_END:
        words = words[:WORDS_AT_EACH_END] + words[-WORDS_AT_EACH_END:]
    return [crc32(word.encode()) for word in words]


def batches_of(path: Path) -> Iterator[Any]:
    """Read and not mapped, so that a pass over a large file leaves none of it in memory."""
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))


def read_columns(path: Path, *names: str) -> list[np.ndarray]:
    columns: list[list[np.ndarray]] = [[] for _ in names]
    for batch in batches_of(path):
        for column, name in zip(columns, names, strict=True):
            column.append(batch[name].to_numpy(zero_copy_only=False).copy())
    return [np.concatenate(column) for column in columns]


def read_lists(path: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """All rows' values end to end, and how many each row has."""
    values, lengths = [], []
    for batch in batches_of(path):
        values.append(batch[name].flatten().to_numpy().copy())
        lengths.append(batch[name].value_lengths().to_numpy())
    return np.concatenate(values), np.concatenate(lengths)
