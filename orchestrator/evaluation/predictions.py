"""A test's example, and one model's answer to it, as the metrics read them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.config.blind_test_section import FieldRule
from orchestrator.data.words import split_words
from orchestrator.evaluation.tasks import NO_LABEL, Task
from orchestrator.evaluation.user_scorer import Scorer
from orchestrator.templates.replies import (
    as_label,
    final_text,
    first_json_object,
    is_json,
    is_thinking,
    json_object_of,
)
from orchestrator.templates.tool_calls import Call, CallSyntax
from trainers.batching.tokens import TokenSequence

MISSING, NOT_CONTAINED = "(missing)", "(not contained)"


@dataclass(frozen=True)
class Example:
    source: str
    record: dict[str, Any]
    prompt: list[dict[str, Any]]
    reference: str | None
    gold: dict[str, Any] | None
    row: int = 0
    """Its place among the rows of its split, from 0. The turns of a conversation share one."""
    other_references: tuple[str, ...] = ()
    tools: list[Any] | None = None
    calls_a_tool: bool = False
    """Whether the reference does."""
    sequences: tuple[TokenSequence, ...] = ()
    """The prompt's tokens with each reference's, which are labelled; or the prompt's alone."""
    rejected: TokenSequence | None = None
    """In a preference pair, the worse answer's."""

    @property
    def references(self) -> tuple[str, ...]:
        return () if self.reference is None else (self.reference, *self.other_references)

    @property
    def prompt_tokens(self) -> np.ndarray:
        return self.sequences[0].prompt()

    @property
    def labelled_tokens(self) -> int:
        return sum(int(sequence.labelled.sum()) for sequence in self.sequences)

    @property
    def expected_fields(self) -> dict[str, Any]:
        return self.acceptable_fields[0]

    @property
    def acceptable_fields(self) -> list[dict[str, Any]]:
        if self.gold is not None:
            return [self.gold]
        objects = () if self.calls_a_tool else map(json_object_of, self.references)
        return [found for found in objects if found] or [{}]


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
    task: Task = field(default_factory=Task)
    syntax: CallSyntax = field(default_factory=CallSyntax)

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
    loss: float | None = None
    """This model's, for each token of the references."""
    judged: float | None = None
    """Its share of the judge's two votes."""
    log_probs: tuple[float, float] | None = None
    """This model's, of a pair's chosen and rejected answers."""
    ranked_right: float | None = None
    """Whether its reward for the chosen one is the higher. A tie is 0.5."""
    had_room: bool = False
    """Whether it was asked again, with many more tokens."""

    @cached_property
    def text(self) -> str:
        """Without its reasoning, and without white space around it. So are `references`."""
        return final_text(self.raw_text)

    @cached_property
    def references(self) -> list[str]:
        return list(map(final_text, self.example.references))

    @property
    def is_free_text(self) -> bool:
        """Whether that is what is asked for, as far as is known."""
        task, example = self.context.task, self.example
        structured = example.calls_a_tool or example.gold or any(map(is_json, self.references))
        return not (structured or task.labels or task.has_values)

    @property
    def undecided(self) -> bool:
        """Whether it was cut off while it could still have become the expected answer."""
        begun = self.text.rstrip("\ufffd")
        on_course = begun and any(reference.startswith(begun) for reference in self.references)
        working = self.context.task.has_values and not self.had_room
        return self.cut_off and bool(on_course or working or is_thinking(self.raw_text))

    @cached_property
    def calls(self) -> list[Call]:
        return self.context.syntax.calls_in(self.raw_text)

    @cached_property
    def acceptable_calls(self) -> list[list[Call]]:
        """Those of each reference that makes any."""
        references = self.example.references if self.example.calls_a_tool else ()
        return [calls for calls in map(self.context.syntax.calls_in, references) if calls]

    @cached_property
    def label(self) -> tuple[str, str] | None:
        """The expected class and the given one, if the task has classes."""
        task = self.context.task
        if not (task.labels and self.references) or self.example.calls_a_tool:
            return None
        given, expected = task.label_in(self.text), list(map(task.label_in, self.references))
        return given if given in expected and given != NO_LABEL else expected[0], given

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.text)

    @cached_property
    def reference_words(self) -> list[str]:
        return split_words(self.references[0] if self.references else "")

    @cached_property
    def fields(self) -> dict[str, Any]:
        return first_json_object(self.text) or {}

    @cached_property
    def labels(self) -> dict[str, tuple[str, str]]:
        """For each field that is scored, the expected label and the given one: by the nearest reference."""
        each = (
            {
                key: (as_label(value), self._given_label(key, value))
                for key, value in expected.items()
                if key not in self.context.unscored
            }
            for expected in self.example.acceptable_fields
        )
        return min(each, key=lambda labels: sum(a != b for a, b in labels.values()))

    def _given_label(self, key: str, expected: Any) -> str:
        if (name := self.context.answer_field(key)) not in self.fields:
            return MISSING
        if (rule := self.context.rules.get(key)) and rule.contained_in:
            parts = _texts(self.fields[name])
            found = all(any(needle in part for part in parts) for needle in _texts(expected))
            return as_label(expected) if found else NOT_CONTAINED
        return as_label(self.fields[name])


def repeated_answers(predictions: Iterable[Prediction]) -> set[str]:
    prompts_by_answer = defaultdict(set)
    for prediction in predictions:
        prompts_by_answer[prediction.text].add(repr(prediction.example.prompt))
    return {answer for answer, prompts in prompts_by_answer.items() if len(prompts) > 1}


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else as_label(item) for item in items]
