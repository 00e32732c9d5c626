"""Scores answers against test rows. Pure: no model and no files."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.blind_test_section import FieldRule
from orchestrator.evaluation.scorer import Scorer, call_scorer
from orchestrator.evaluation.statistics import macro_f1, paired_gain
from orchestrator.runs.scores import Confusion, Confusions, Scores
from orchestrator.templates.replies import final_text, first_json_object, is_json, json_object_of

MISSING, NOT_CONTAINED = "(missing)", "(not contained)"
MOST_CONFUSIONS = 10


@dataclass(frozen=True)
class Question:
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
class Rubric:
    rules: Mapping[str, FieldRule] = field(default_factory=dict)
    required_fields: Sequence[str] = ()
    scorer: Scorer | None = None
    unscored: Collection[str] = ()
    """Gold keys of which it is not known what field they describe."""

    def answer_field(self, gold_key: str) -> str:
        rule = self.rules.get(gold_key)
        return (rule and (rule.equals or rule.contained_in)) or gold_key


@dataclass(frozen=True)
class Marked:
    """One answer's scores, and for each field its (expected, given) labels."""

    scores: dict[str, float]
    labels: dict[str, tuple[str, str]]


def mark(question: Question, answer: str, cut_off: bool, rubric: Rubric) -> Marked:
    scores: dict[str, float] = {}
    # These two ask that nothing follows, and an answer that was cut off has not ended.
    if question.reference is not None:
        scores["exact_match"] = not cut_off and final_text(answer) == final_text(question.reference)
    scores["valid_json"] = not cut_off and is_json(answer)
    given = first_json_object(answer) or {}
    if rubric.required_fields:
        scores["required_fields"] = all(name in given for name in rubric.required_fields)
    labels = {
        key: _labels(key, value, given, rubric)
        for key, value in question.expected_fields.items()
        if key not in rubric.unscored
    }
    if labels:
        scores["all_fields"] = all(expected == found for expected, found in labels.values())
    scores |= {f"{key}.accuracy": expected == found for key, (expected, found) in labels.items()}
    if rubric.scorer is not None:
        scores |= call_scorer(rubric.scorer, answer, question.record, question.source)
    scores["cut_off"] = cut_off
    return Marked({name: float(score) for name, score in scores.items()}, labels)


def _labels(key: str, value: Any, given: dict[str, Any], rubric: Rubric) -> tuple[str, str]:
    expected, name = _label(value), rubric.answer_field(key)
    if name not in given:
        return expected, MISSING
    if key in rubric.rules and rubric.rules[key].contained_in:
        parts = given[name] if isinstance(given[name], list) else [given[name]]
        needles = value if isinstance(value, list) else [value]
        found = all(any(_text(needle) in _text(part) for part in parts) for needle in needles)
        return expected, expected if found else NOT_CONTAINED
    return expected, _label(given[name])


def _label(value: Any) -> str:
    """As JSON, so that true is not 1 and "1" is not 1; but 1.0 is."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(
        value.strip() if isinstance(value, str) else value, sort_keys=True, ensure_ascii=False
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _label(value)


def compare(base: Sequence[Marked], adapter: Sequence[Marked], **details: Any) -> Scores:
    """A metric is the mean over the rows that it applies to. `details` are further fields."""
    gains = {}
    for name in _names([marked.scores for marked in adapter]):
        pairs = [
            (b.scores[name], a.scores[name])
            for b, a in zip(base, adapter, strict=True)
            if name in b.scores and name in a.scores
        ]
        if pairs:
            gains[name] = paired_gain(*zip(*pairs, strict=True))
    return Scores(
        rows=len(adapter),
        base=_metrics(base),
        adapter=_metrics(adapter),
        gain=gains,
        confusions=Confusions(base=_confusions(base), adapter=_confusions(adapter)),
        **details,
    )


def _names(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _metrics(rows: Sequence[Marked]) -> dict[str, float]:
    metrics = {}
    for name in _names([row.scores for row in rows]):
        values = [row.scores[name] for row in rows if name in row.scores]
        metrics[name] = sum(values) / len(values)
        key = name.removesuffix(".accuracy")
        if key != name and (pairs := [row.labels[key] for row in rows if key in row.labels]):
            metrics[f"{key}.macro_f1"] = macro_f1(pairs)
    return metrics


def _confusions(rows: Sequence[Marked]) -> list[Confusion]:
    wrong = Counter(
        (key, *pair) for row in rows for key, pair in row.labels.items() if pair[0] != pair[1]
    )
    return [
        Confusion(field=key, expected=expected, given=given, count=count)
        for (key, expected, given), count in wrong.most_common(MOST_CONFUSIONS)
    ]
