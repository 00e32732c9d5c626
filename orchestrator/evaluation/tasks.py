"""Tells from a test's references what kind of answer it asks for, and so how answers are measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from orchestrator.data.words import split_words
from orchestrator.evaluation.final_answers import given_value, stated_value
from orchestrator.templates.replies import final_text, is_json

MOST_LABEL_WORDS, MOST_LABEL_CHARACTERS, FEW_LABELS = 8, 80, 5
NO_LABEL = "(no label)"
# A label as short as "A" or "no" is found in a sentence only as it is spelled.
SHORTEST_IN_ANY_CASE = 3


@dataclass(frozen=True)
class Task:
    """With neither, whatever is no JSON and no tool call is free text."""

    has_values: bool = False
    """Whether most references come to a number or a boxed result."""
    labels: tuple[str, ...] = ()
    """The classes, if the references are short and recur."""

    @classmethod
    def of(cls, references: Sequence[str]) -> "Task":
        """From one reference of each prompt."""
        texts = [final_text(text) for text in references]
        has_values = 2 * sum(stated_value(text) is not None for text in texts) > len(texts)
        distinct = {_key(text): text for text in reversed(texts)}
        recur = 2 * len(distinct) <= len(texts) or len(distinct) < min(FEW_LABELS + 1, len(texts))
        are_labels = recur and all(map(_is_short, distinct.values()))
        return cls(has_values, tuple(distinct.values()) if are_labels else ())

    def label_in(self, answer: str) -> str:
        """The one that it is, or else the only one that it names: a base answers in a sentence."""
        if label := self._by_key.get(_key(answer)):
            return label
        if self.has_values:
            return self._by_value.get(given_value(answer) or "", NO_LABEL)
        named = {self._by_key.get(_key(found)) for found in self._pattern.findall(answer)}
        return (len(named) == 1 and named.pop()) or NO_LABEL

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {_key(label): label for label in self.labels}

    @cached_property
    def _by_value(self) -> dict[str | None, str]:
        return {stated_value(label): label for label in self.labels}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """The longest first, so that "not spam" is not taken for "spam"."""
        bare = sorted((label.rstrip(".") for label in self.labels), key=len, reverse=True)
        each = (f"(?{'i' * (len(x) >= SHORTEST_IN_ANY_CASE)}:{re.escape(x)})" for x in bare)
        return re.compile(rf"(?<![A-Za-z0-9_])(?:{'|'.join(each)})(?![A-Za-z0-9_])")


def _key(text: str) -> str:
    return " ".join(text.casefold().split()).strip("\"'*`").rstrip(".\u3002")


def _is_short(text: str) -> bool:
    short = len(text) <= MOST_LABEL_CHARACTERS and len(split_words(text)) <= MOST_LABEL_WORDS
    return bool(_key(text)) and short and "\n" not in text and not is_json(text)
