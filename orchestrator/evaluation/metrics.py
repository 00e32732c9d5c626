"""The blind test's metrics. To add one, write its function here and give it a line in `METRICS`.

The record, the terminal, the report, the model card and the trackers all follow from that line.
A function gives None for a row that it does not apply to.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from orchestrator.data.words import split_words
from orchestrator.evaluation.final_answers import given_value, stated_value
from orchestrator.evaluation.predictions import Prediction
from orchestrator.evaluation.user_scorer import call_scorer
from orchestrator.runs.scores import Scores
from orchestrator.templates.replies import is_json

TEST, REGRESSION = "blind test", "regression set"
PAIR_METRIC = "reward_accuracy"
LONGEST_SHORT_REFERENCE, REPEATED_WORDS = 12, 4


def exact_match(answer: Prediction) -> bool | None:
    """It asks that nothing follows, and an answer that was cut off has not ended."""
    if not answer.references:
        return None
    return not answer.cut_off and answer.text in answer.references


def chrf(answer: Prediction) -> float | None:
    if not (answer.is_free_text and answer.references):
        return None
    return chrf_of(answer.text, answer.references)


def chrf_of(text: str, references: Sequence[str]) -> float:
    from sacrebleu import sentence_chrf

    return sentence_chrf(text, references).score / 100


def rouge_l(answer: Prediction) -> float | None:
    """The F1 score of the longest common subsequence of words, with the nearest reference."""
    from rapidfuzz.distance import Indel

    if not (answer.is_free_text and answer.references):
        return None
    references = map(split_words, answer.references)
    return max(Indel.normalized_similarity(answer.words, words) for words in references)


def length(answer: Prediction) -> int | None:
    return len(answer.words) if answer.is_free_text else None


def repetition(answer: Prediction) -> float | None:
    if not answer.is_free_text:
        return None
    runs = list(zip(*(answer.words[start:] for start in range(REPEATED_WORDS)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0


def accuracy(answer: Prediction) -> bool | None:
    return answer.label and answer.label[0] == answer.label[1]


def final_answer(answer: Prediction) -> bool | None:
    """An answer that was cut off has come to none, whatever number it had reached."""
    expected = set(map(stated_value, answer.references)) - {None}
    if not (answer.context.task.has_values and expected):
        return None
    return not answer.cut_off and given_value(answer.text) in expected


def tool_name(answer: Prediction) -> bool | None:
    names = [sorted(call.name for call in calls) for calls in answer.acceptable_calls]
    return sorted(call.name for call in answer.calls) in names if names else None


def tool_call(answer: Prediction) -> bool | None:
    """Several calls in one turn may come in any order."""
    expected = list(map(Counter, answer.acceptable_calls))
    return not answer.cut_off and Counter(answer.calls) in expected if expected else None


def unwanted_call(answer: Prediction) -> bool | None:
    example = answer.example
    should_not = example.tools and example.references and not example.calls_a_tool
    return bool(answer.calls) if should_not else None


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

    is_neutral: bool = False
    """Whether neither more nor less of it is better."""
    decimals: int = 3
    """If it is no rate."""

    @property
    def format(self) -> str:
        return ".1%" if self.is_rate else f".{self.decimals}f"


# In the order in which they are shown.
METRICS = [
    Metric("tool_name", tool_name, [TEST], priority=22),
    Metric("tool_call", tool_call, [TEST], priority=21),
    Metric("unwanted_call", unwanted_call, [TEST], lower_is_better=True),
    Metric("accuracy", accuracy, [TEST], priority=23),
    Metric("final_answer", final_answer, [TEST], priority=24),
    Metric("judge", lambda answer: answer.judged, [TEST], priority=25),
    Metric(PAIR_METRIC, lambda answer: answer.ranked_right, [TEST], priority=26),
    Metric("chrf", chrf, [TEST], priority=27),
    Metric("rouge_l", rouge_l, [TEST], priority=28),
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
    Metric("loss", lambda answer: answer.loss, [TEST], lower_is_better=True, is_rate=False),
    Metric("length", length, [TEST], is_rate=False, is_neutral=True, decimals=1),
    Metric("repetition", repetition, [TEST], lower_is_better=True),
    Metric("cut_off", lambda answer: answer.cut_off, [TEST, REGRESSION], lower_is_better=True),
]
TOOL_METRICS = ("tool_call", "tool_name")


def label_of(name: str) -> str:
    return "judge (model-judged)" if name == "judge" else name


@cache
def metric(name: str) -> Metric:
    """The last line that matches a stored score's name. One without a line is a plain rate."""
    matching = (one for one in reversed(METRICS) if fnmatchcase(name, one.name))
    return next(matching, None) or Metric(name, lambda _: None, [])


def verdict_metrics(scores: Scores) -> list[str]:
    """Those that say whether an answer is right, the most telling first."""
    priorities = {name: p for name in scores.gain if (p := metric(name).priority) is not None}
    names = sorted(priorities, key=priorities.__getitem__)
    if "tool_call" in names:  # What is said between the calls cannot stand in for them.
        return [name for name in names if name in TOOL_METRICS or name.startswith("scorer.")]
    # A few JSON answers among free text must not decide for all.
    return sorted(
        names, key=lambda name: name in scores.few_rows and not name.startswith("scorer.")
    )


def main_metric(scores: Scores, but: str = "") -> str | None:
    """The first that either side ever meets. It is never chosen by the size of its gain."""
    names = [name for name in verdict_metrics(scores) if name != but]
    met = (name for name in names if scores.base[name] or scores.adapter[name])
    return next(met, names[0] if names else None)


def shown_metrics(scores: Scores) -> list[str]:
    return shown_among(scores.base, scores.adapter)


def shown_among(one: Mapping[str, float], other: Mapping[str, float]) -> list[str]:
    """Those that both sides have; but `valid_json` only where JSON is expected or given."""
    names = [name for name in other if name in one]
    gave_json = one.get("valid_json") or other.get("valid_json")
    return [name for name in names if name != "valid_json" or gave_json or "all_fields" in names]
