"""The blind test's metrics. To add one, write its function here and give it a line in `METRICS`.

The record, the terminal, the report, the model card and the trackers all follow from that line.
A function gives None for a row that it does not apply to.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from orchestrator.evaluation.predictions import Prediction
from orchestrator.evaluation.user_scorer import call_scorer
from orchestrator.runs.scores import Scores
from orchestrator.templates.replies import is_json

TEST, REGRESSION = "blind test", "regression set"
LONGEST_SHORT_REFERENCE = 12


def exact_match(answer: Prediction) -> bool | None:
    """It asks that nothing follows, and an answer that was cut off has not ended."""
    if answer.reference is None:
        return None
    return not answer.cut_off and answer.text == answer.reference


def valid_json(answer: Prediction) -> bool:
    return not answer.cut_off and is_json(answer.text)


def required_fields(answer: Prediction) -> bool | None:
    names = answer.context.required_fields
    return all(name in answer.fields for name in names) if names else None


def contains_reference(answer: Prediction) -> bool | None:
    if not 0 < len(answer.reference_words) <= LONGEST_SHORT_REFERENCE:
        return None
    return f" {' '.join(answer.reference_words)} " in f" {' '.join(answer.words)} "


def word_overlap(answer: Prediction) -> float | None:
    if len(expected := answer.reference_words) <= LONGEST_SHORT_REFERENCE:
        return None
    shared = Counter(expected) & Counter(answer.words)
    return 2 * shared.total() / (len(expected) + len(answer.words))


def all_fields(answer: Prediction) -> bool | None:
    return all(field_accuracy(answer).values()) if answer.labels else None


def field_accuracy(answer: Prediction) -> dict[str, bool]:
    return {key: expected == given for key, (expected, given) in answer.labels.items()}


def user_scores(answer: Prediction) -> dict[str, float] | None:
    example, scorer = answer.example, answer.context.scorer
    return call_scorer(scorer, answer.raw_text, example.record, example.source) if scorer else None


def training_format(answer: Prediction) -> bool | None:
    """Whether it has a field of the training answers that the example does not ask for."""
    if not answer.context.training_fields:
        return None
    unasked = set(answer.context.training_fields) - answer.example.expected_fields.keys()
    # An object that was cut off, or is broken, has fallen into the format too.
    first_key = re.findall(r'\A\{\s*"([^"]*)"\s*:', answer.text)
    return not unasked.isdisjoint([*answer.fields, *first_key])


def stock_answer(answer: Prediction) -> bool:
    right = contains_reference(answer) or all_fields(answer)
    return bool(answer.text) and answer.text in answer.context.repeated and not right


@dataclass(frozen=True)
class Metric:
    name: str
    """With a `*`, the function gives several scores, and their keys take its place."""
    score: Callable[[Prediction], float | Mapping[str, float] | None]
    eval_sets: Collection[str]
    priority: int | None = None
    """Only if more of it means a better answer. The verdict goes by the lowest that applies."""
    lower_is_better: bool = False
    is_rate: bool = True
    """Whether it lies from 0 to 1."""

    @property
    def format(self) -> str:
        return ".1%" if self.is_rate else ".3f"


# In the order in which they are shown.
METRICS = [
    Metric("exact_match", exact_match, [TEST], priority=30),
    Metric("valid_json", valid_json, [TEST]),
    Metric("required_fields", required_fields, [TEST]),
    Metric("contains_reference", contains_reference, [REGRESSION]),
    Metric("word_overlap", word_overlap, [REGRESSION]),
    Metric("all_fields", all_fields, [TEST, REGRESSION], priority=10),
    Metric("*.accuracy", field_accuracy, [TEST, REGRESSION], priority=40),
    Metric("scorer.*", user_scores, [TEST], priority=20, is_rate=False),
    Metric("training_format", training_format, [REGRESSION], lower_is_better=True),
    Metric("stock_answer", stock_answer, [REGRESSION], lower_is_better=True),
    Metric("empty", lambda answer: not answer.text, [REGRESSION], lower_is_better=True),
    Metric("cut_off", lambda answer: answer.cut_off, [TEST, REGRESSION], lower_is_better=True),
]


@cache
def metric(name: str) -> Metric:
    """The last line that matches a stored score's name. One without a line is a plain rate."""
    matching = (one for one in reversed(METRICS) if fnmatchcase(name, one.name))
    return next(matching, None) or Metric(name, lambda _: None, [])


def verdict_metrics(scores: Scores) -> list[str]:
    """Those that say whether an answer is right, the most telling first."""
    priorities = {name: p for name in scores.gain if (p := metric(name).priority) is not None}
    return sorted(priorities, key=priorities.__getitem__)


def main_metric(scores: Scores) -> str | None:
    """The first that either side ever meets. It is never chosen by the size of its gain."""
    names = verdict_metrics(scores)
    met = (name for name in names if scores.base[name] or scores.adapter[name])
    return next(met, names[0] if names else None)


def shown_metrics(scores: Scores) -> list[str]:
    """Those that both sides have; but `valid_json` only where JSON is expected or given."""
    names = [name for name in scores.adapter if name in scores.base]
    gave_json = scores.base.get("valid_json") or scores.adapter.get("valid_json")
    return [name for name in names if name != "valid_json" or gave_json or "all_fields" in names]
