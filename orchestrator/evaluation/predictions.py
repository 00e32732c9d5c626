"""A test's example, and one model's answer to it, as the metrics read them."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.config.blind_test_section import FieldRule
from orchestrator.data.words import split_words
from orchestrator.evaluation.user_scorer import Scorer
from orchestrator.templates.replies import (
    final_text,
    first_json_object,
    is_thinking,
    json_object_of,
)

MISSING, NOT_CONTAINED = "(missing)", "(not contained)"


@dataclass(frozen=True)
class Example:
    source: str
    record: dict[str, Any]
    prompt: list[dict[str, Any]]
    reference: str | None
    gold: dict[str, Any] | None
    row: int = 0
    """Its place among the rows of its split, from 0."""

    @property
    def expected_fields(self) -> dict[str, Any]:
        if self.gold is not None:
            return self.gold
        return json_object_of(self.reference or "") or {}


@dataclass(frozen=True)
class ScoringContext:
    """What metrics know beyond the one answer."""

    rules: Mapping[str, FieldRule] = field(default_factory=dict)
    required_fields: Sequence[str] = ()
    scorer: Scorer | None = None
    unscored: Collection[str] = ()
    """Gold keys of which it is not known what field they describe."""
    training_fields: Sequence[str] = ()
    """Those that every JSON training answer has."""
    repeated: Collection[str] = ()
    """The answers that this model gave to more than one prompt."""

    def answer_field(self, gold_key: str) -> str:
        rule = self.rules.get(gold_key)
        return (rule and (rule.equals or rule.contained_in)) or gold_key


@dataclass(frozen=True)
class Prediction:
    """What a metric is given. Whatever several metrics read is worked out once."""

    example: Example
    raw_text: str
    cut_off: bool
    context: ScoringContext = field(default_factory=ScoringContext)
    scores: dict[str, float] = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        """Without its reasoning, and without white space around it. So is `reference`."""
        return final_text(self.raw_text)

    @cached_property
    def reference(self) -> str | None:
        return self.example.reference and final_text(self.example.reference)

    @property
    def undecided(self) -> bool:
        """Whether it was cut off while it could still have become the expected answer."""
        on_course = self.text and (self.reference or "").startswith(self.text.rstrip("\ufffd"))
        return self.cut_off and bool(on_course or is_thinking(self.raw_text))

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.text)

    @cached_property
    def reference_words(self) -> list[str]:
        return split_words(self.reference or "")

    @cached_property
    def fields(self) -> dict[str, Any]:
        return first_json_object(self.text) or {}

    @cached_property
    def labels(self) -> dict[str, tuple[str, str]]:
        """For each field that is scored, the expected label and the given one."""
        return {
            key: (_label(value), self._given_label(key, value))
            for key, value in self.example.expected_fields.items()
            if key not in self.context.unscored
        }

    def _given_label(self, key: str, expected: Any) -> str:
        if (name := self.context.answer_field(key)) not in self.fields:
            return MISSING
        if (rule := self.context.rules.get(key)) and rule.contained_in:
            parts = _texts(self.fields[name])
            found = all(any(needle in part for part in parts) for needle in _texts(expected))
            return _label(expected) if found else NOT_CONTAINED
        return _label(self.fields[name])


def repeated_answers(predictions: Iterable[Prediction]) -> set[str]:
    prompts_by_answer = defaultdict(set)
    for prediction in predictions:
        prompts_by_answer[prediction.text].add(repr(prediction.example.prompt))
    return {answer for answer, prompts in prompts_by_answer.items() if len(prompts) > 1}


def _label(value: Any) -> str:
    """As JSON, so that true is not 1 and "1" is not 1; but 1.0 is."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(
        value.strip() if isinstance(value, str) else value, sort_keys=True, ensure_ascii=False
    )


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else _label(item) for item in items]
