"""Finds the test rows whose prompt came before a trained answer, from the token files alone.

Decoding a million rows would take minutes. So each prompt first gets a checksum of its characters,
summed from its tokens' own, and only those whose checksum a test prompt has are decoded.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.data.tokens.metadata import batches_of
from orchestrator.evaluation.template_markers import TemplateMarkers, occurrences
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.replies import final_text
from trainers.batching.tokens import TokenFile, TokenSequence

# Raise it when the same files would give other rows, so that no cache serves the old ones.
RULES_VERSION = 3
# NFKD alone would make 22 of 2².
RAISED_OR_LOWERED = re.compile("[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f]")
SPACE = re.compile(r"[\s\u200b\u2060\ufeff]+")
SPACE_NOT_BETWEEN_DIGITS = re.compile(r" (?:(?<!\d )|(?!\d))")
PART_OF_A_CHARACTER = "\ufffd"


def normalized(text: str) -> str:
    """Without case, Unicode form and white space, unless that parts two numbers."""
    if not text.isascii():
        text = RAISED_OR_LOWERED.sub(r"^\g<0>", text)
        text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return SPACE_NOT_BETWEEN_DIGITS.sub("", SPACE.sub(" ", text.lower()))


class Exchange(NamedTuple):
    """The tokens of a prompt, in two parts, and of its answer."""

    system: np.ndarray
    turns: np.ndarray
    answer: np.ndarray


def seen_rows(test: Path, trained: Iterable[Path], template: ChatTemplate) -> list[int]:
    reader, file = _Reader(template), TokenFile(test)
    asked = [reader.last_exchange(file.sequence(row)) for row in range(file.rows)]
    questions = [reader.text(exchange.turns) for exchange in asked]
    wanted, prefilter = set(questions), _Prefilter(reader, asked, questions)
    answers_by_system: dict[str, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for batch in (batch for path in trained for batch in batches_of(path)):
        ids, labels = (batch[name].flatten().to_numpy() for name in ("input_ids", "labelled"))
        bounds = reader.bounds(ids, labels, batch["input_ids"].value_lengths().to_numpy())
        for start, turns, asking_end, answer, end in bounds[prefilter.passes(ids, bounds)].tolist():
            if (question := reader.text(ids[turns:asking_end])) in wanted:
                answers = answers_by_system[question][reader.system(ids[start:turns])]
                answers.add(reader.answer(ids[answer:end]))
    return [
        row
        for row, (question, exchange) in enumerate(zip(questions, asked, strict=True))
        if question in answers_by_system and _is_same(exchange, answers_by_system[question], reader)
    ]


def _is_same(test: Exchange, answers_by_system: dict[int, set[int]], reader: "_Reader") -> bool:
    """The user's turns were trained on. Another system prompt may still make another question."""
    if (system := reader.system(test.system)) in answers_by_system:
        return True
    answers, *others = answers_by_system.values()
    if any(other != answers for other in others):  # The system prompts tell those rows apart.
        return False
    asks_nothing = system == reader.no_system
    return asks_nothing or not len(test.answer) or reader.answer(test.answer) in answers


class _Reader:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.markers = template, TemplateMarkers.of(template)
        self._systems: dict[bytes, int] = {}
        ids = np.array(template.tokenizer.encode(self.markers.bare, add_special_tokens=False))
        bare = self.last_exchange(TokenSequence(ids, np.zeros(len(ids), dtype=bool)))
        self.no_system = self.system(bare.system)
        turns = template.decode(bare.turns)
        self.dates_turns = any(date.search(turns) for date in self.markers.dates)

    def text(self, tokens: np.ndarray) -> str:
        return normalized(self.markers.undated(self.template.decode(tokens.tolist())))

    def system(self, tokens: np.ndarray) -> int:
        if (key := tokens.tobytes()) not in self._systems:
            self._systems = {key: hash(self.text(tokens))}  # Most rows have the last one's.
        return self._systems[key]

    def answer(self, tokens: np.ndarray) -> int:
        return hash(normalized(final_text(self.template.decode(tokens.tolist()))))

    def last_exchange(self, row: TokenSequence) -> Exchange:
        """Of a test row, which may have no answer."""
        prompt = row.prompt()
        ids, label = np.append(prompt, -1), np.arange(len(prompt) + 1) == len(prompt)
        ((_, turns, end, _, _),) = self.bounds(ids, label, np.array([len(ids)]))
        return Exchange(prompt[:turns], prompt[turns:end], row.input_ids[row.labelled])

    def bounds(self, ids: np.ndarray, labels: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Of sequences that lie end to end, for each trained answer: where its sequence starts,
        where its prompt's turns start and end, and where it starts and ends."""
        edges = np.flatnonzero(np.diff(labels.astype(bool), prepend=False, append=False))
        answers, ends = edges[::2], edges[1::2]
        starts = np.cumsum(lengths) - lengths
        starts = starts[np.searchsorted(starts, answers, "right") - 1]

        users = np.append(occurrences(self.markers.user_opening, ids), len(ids))
        first_user = users[np.searchsorted(users, starts)]
        turns = np.where(first_user < answers, first_user, starts)

        # An answer may begin with a part that is not trained, and that is no part of its prompt.
        opening = self.markers.answer_opening
        opened = np.append(0, occurrences(opening, ids) + len(opening))
        opened = opened[np.searchsorted(opened, answers, "right") - 1]
        unfinished = (opened > turns) & (self.stops_between(ids, opened, answers) == 0)
        return np.stack([starts, turns, np.where(unfinished, opened, answers), answers, ends], 1)

    def stops_between(self, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return _count_between(np.isin(ids, self.template.stop_tokens, kind="sort"), starts, ends)


class _Prefilter:
    """Lets through every prompt that may be one of the test's, and few others."""

    def __init__(self, reader: _Reader, asked: list[Exchange], questions: list[str]) -> None:
        self._reader = reader
        self._checksums = np.array([*map(_checksum, questions)], dtype=np.uint64)
        stops = reader.template.stop_tokens
        self._stop_counts = [*{int(np.isin(one.turns, stops).sum()) for one in asked}]
        size = max(reader.template.tokenizer.get_vocab().values()) + 1
        self._of_token = np.zeros(size, dtype=np.uint64)
        self._known, self._partial = np.zeros((2, size), dtype=bool)

    def passes(self, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        for token in np.unique(ids[~self._known[ids]]).tolist():
            text = self._reader.template.decode([token])
            self._of_token[token], self._known[token] = _checksum(normalized(text)), True
            self._partial[token] = PART_OF_A_CHARACTER in text
        starts, ends = bounds[:, 1], bounds[:, 2]
        sums = np.append(np.uint64(0), np.cumsum(self._of_token[ids]))
        unsure = (_count_between(self._partial[ids], starts, ends) > 0) | self._reader.dates_turns
        as_many_turns = np.isin(self._reader.stops_between(ids, starts, ends), self._stop_counts)
        return as_many_turns & (unsure | np.isin(sums[ends] - sums[starts], self._checksums))


def _checksum(text: str) -> int:
    """A sum over the characters, so a text's is the sum of its parts'."""
    codes = np.frombuffer(text.replace(" ", "").encode("utf-32-le"), np.uint32).astype(np.uint64)
    mixed = codes * np.uint64(0x9E3779B97F4A7C15)
    return int(((mixed ^ (mixed >> np.uint64(29))) * mixed).sum())


def _count_between(flags: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(flags)
    return np.searchsorted(places, ends) - np.searchsorted(places, starts)
