"""Turns a chunk of records into tokens. The same code runs in this process and on a cluster."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.data_section import DataSection
from orchestrator.data.counts import Counts, tally
from orchestrator.data.layout import Layout
from orchestrator.data.readers.records import Record
from orchestrator.data.schemas.conversations import conversation_of, fields_of
from orchestrator.data.schemas.pairs import holds_pair, pair_of
from orchestrator.data.schemas.recognition import format_name
from orchestrator.data.tokens import metadata
from orchestrator.data.tokens.writer import token_batch
from orchestrator.data.values import as_text, is_blank, plain_name, quoted
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow, Conversation
from orchestrator.templates.reasoning import says_nothing
from orchestrator.templates.replies import json_object_of
from trainers.batching.tokens import TokenSequence

# About a million tokens. A tokenizer takes some hundred bytes of memory for each character.
MOST_CHARACTERS = 4_000_000
# Each ends "3 of 10 rows ...".
FORGED = "spell a special token, which the model reads as that token."
EMPTY = {"assistant": "have an empty answer.", "user": "have an empty prompt."}
DECOMPOSED = (
    "hold accents as separate characters (NFD). They are kept so, but keyboards type them joined."
)
LOOSE_ACCENT = re.compile("[A-Za-z][\u0300-\u0303\u0308\u030a\u030c\u0327]")
Chunk = list[tuple[int, Record]]
"""Records, each with the index of its file."""


@dataclass(frozen=True)
class TokenizedChunk:
    counts: Counts
    tokens: Any = None
    """An Arrow batch, as `metadata` is. Both are None if no row was kept."""
    metadata: Any = None


@dataclass(frozen=True)
class RowTokenizer:
    template: ChatTemplate
    data: DataSection
    layouts: list[Layout]
    """One for each file."""
    for_test: bool
    positions: int | None
    """The only limit for test prompts, and for other rows unless data.max_length is a number."""
    group_by: str | None
    paired: bool = False
    """Whether each row is a preference pair. A test row only may be."""

    def identity(self) -> list[Any]:
        """All that decides its output, beside the files."""
        data = self.data
        length = data.max_length or ["auto", self.positions, self.template.stop_tokens]
        limits = (
            ["test", self.positions]
            if self.for_test
            else [length, data.overlong, data.train_on, self.group_by, data.allow_empty_answers]
        )
        return [
            self.template.fingerprint,
            limits,
            data.allow_special_tokens,
            *["pairs"] * self.paired,
        ]

    def tokenize(self, chunk: Chunk) -> TokenizedChunk:
        counts = Counts(rows=len(chunk))
        sequences: list[TokenSequence] = []
        origins: list[tuple[int, int, int]] = []
        rows: list[dict[str, Any]] = []
        for file, record in chunk:
            try:
                kept, found = self._row(record, self.layouts[file], counts)
            except BadRow as problem:
                counts.bad += 1
                counts.problems.append((file, record.line, record.item, str(problem)))
                continue
            if kept:
                sequences += kept
                origins += [(len(rows), file, record.line)] * len(kept)
                rows.append({"file": file, "line": record.line, "item": record.item, **found})
        if not rows:
            return TokenizedChunk(counts)
        return TokenizedChunk(
            counts,
            token_batch(sequences, origins),
            pa.RecordBatch.from_pylist(rows, metadata.SCHEMA),
        )

    def _row(
        self, record: Record, layout: Layout, counts: Counts
    ) -> tuple[list[TokenSequence], dict[str, Any]]:
        fields = fields_of(record.value())
        sides = self._sides(fields, layout)
        conversation, group = sides[0], self._group(fields)
        texts = [conversation.text or "", *(t["content"] for side in sides for t in side.messages)]
        if sum(map(len, texts)) > MOST_CHARACTERS:
            raise BadRow(f"holds over {MOST_CHARACTERS:,} characters; split it")
        forged = any([self._is_forged(side) for side in sides])  # noqa: C419 (each may raise)
        self._check_answers(conversation)  # An empty answer may well be the rejected one.
        if len(sides) > 1:
            whole = [pair_sequence(self.template, side) for side in sides]
        elif self.for_test:
            whole = [self.template.test_sequence(conversation)]
        else:
            whole = self.template.training_sequences(conversation)
        kept, length = self._fitted(whole, conversation, counts), max(map(len, whole))
        tally(counts.formats, format_name(conversation.parts))
        if not self.for_test:
            unread = fields.keys() - {*conversation.parts.values(), self.group_by}
            for name in [*(n for n in unread if not is_blank(fields[n])), *conversation.unused]:
                tally(counts.unused_fields, name[:40])
        if not kept:
            counts.dropped += 1
            tally(counts.dropped_lengths, str(length))
            return [], {}
        for remark in self._remarks(conversation, texts) + [FORGED] * forged:
            tally(counts.remarks, remark)
        _note_json_answer(conversation, counts)
        found, *others = (metadata.fingerprints(side, for_test=self.for_test) for side in sides)
        if others:
            found = found._replace(answer=metadata.digest((found.answer, others[0].answer)))
        return kept, {"length": length, "repeat": False, "group": group, **found._asdict()}

    def _sides(self, fields: dict[str, Any], layout: Layout) -> list[Conversation]:
        if self.paired and (not self.for_test or holds_pair(fields, layout)):
            return list(pair_of(fields, layout)[:2])
        last_only = self.data.train_on == "last"
        return [conversation_of(fields, for_test=self.for_test, layout=layout, last_only=last_only)]

    def _group(self, fields: dict[str, Any]) -> int:
        if self.group_by is None:
            return 0
        value = fields.get(plain_name(self.group_by))
        if value is None:
            value = fields
            for name in self.group_by.split("."):
                value = fields_of(value).get(plain_name(name)) if isinstance(value, dict) else None
        if is_blank(value):
            raise BadRow(f"has no {quoted(self.group_by)}, which data.group_by names")
        return metadata.digest(
            value if isinstance(value, list) else as_text(value, "its group").strip()
        )

    def _remarks(self, conversation: Conversation, texts: list[str]) -> list[str]:
        remarks = self.template.remarks(conversation) if conversation.messages else []
        empty = {
            turn["role"]
            for turn in conversation.messages
            if is_blank(turn["content"]) and "tool_calls" not in turn
        }
        remarks += [EMPTY[role] for role in EMPTY if role in empty]
        if any(not text.isascii() and LOOSE_ACCENT.search(text) for text in texts):
            remarks.append(DECOMPOSED)
        return remarks

    def _is_forged(self, conversation: Conversation) -> bool:
        forged = self.template.forged_tokens(conversation)
        if forged and not self.data.allow_special_tokens:
            raise BadRow(
                f"its text spells the special token {forged[0]}, which the model would take for "
                "the template's own; remove it, or set data.allow_special_tokens=true"
            )
        return bool(forged)

    def _check_answers(self, conversation: Conversation) -> None:
        if self.for_test or self.data.allow_empty_answers:
            return
        for index, turn in enumerate(conversation.messages):
            trained = turn["role"] == "assistant" and index not in conversation.untrained
            if trained and says_nothing(turn["content"]) and "tool_calls" not in turn:
                raise BadRow(
                    "has an empty answer; fill it in, or if the model is to answer with nothing, "
                    "set data.allow_empty_answers=true"
                )

    def _fitted(
        self, whole: list[TokenSequence], conversation: Conversation, counts: Counts
    ) -> list[TokenSequence]:
        if self.for_test:
            return [] if self.positions and len(whole[0].prompt()) >= self.positions else whole
        limit = self.data.max_length or self.positions
        if limit is None or all(len(sequence) <= limit for sequence in whole):
            return whole
        heads = [sequence.head(limit) for sequence in whole if self.data.overlong == "truncate"]
        if self.data.max_length is None and conversation.text is None:
            heads = [_whole_answers(head, self.template.stop_tokens) for head in heads]
        heads = [head for head in heads if head.labelled.any()]
        if self.paired and len(heads) < len(whole):
            heads = []
        counts.truncated += bool(heads)
        counts.lost_labels += _labels(whole) - _labels(heads)
        return heads


def pair_sequence(template: ChatTemplate, side: Conversation) -> TokenSequence:
    sequence, *others = template.training_sequences(side)
    if others:
        raise BadRow(
            "its answers differ over several turns, which this chat template rewrites as the "
            "conversation goes on; end both after the first turn that differs"
        )
    return sequence


def _whole_answers(head: TokenSequence, stops: tuple[int, ...]) -> TokenSequence:
    """An answer that is cut in two teaches the model not to end."""
    ends = np.flatnonzero(head.labelled & np.isin(head.input_ids, stops))
    return head.head(int(ends[-1]) + 1 if len(ends) else 0)


def _labels(sequences: list[TokenSequence]) -> int:
    return sum(int(sequence.labelled.sum()) for sequence in sequences)


def _note_json_answer(conversation: Conversation, counts: Counts) -> None:
    answers = [message for message in conversation.messages if message["role"] == "assistant"]
    if answers and (fields := json_object_of(answers[-1]["content"])) is not None:
        counts.json_answers += 1
        for name in fields:
            tally(counts.answer_fields, name)
