"""Scores answers by every metric, and sets one model's scores against the other's. Pure."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from orchestrator.evaluation.metrics import METRICS, chrf_of, metric
from orchestrator.evaluation.predictions import Prediction, ScoringContext
from orchestrator.evaluation.statistics import grouped_gain, macro_f1, paired_gain
from orchestrator.runs.scores import Confusion, Confusions, Gain, Scores

SIDES = ("base", "adapter")
MOST_CONFUSIONS, FEWEST_FOR_CONTROL = 10, 8
LABEL = "label"


def score_row(prediction: Prediction, context: ScoringContext, eval_set: str) -> Prediction:
    """A copy that has its scores. `eval_set` is `TEST` or `REGRESSION`."""
    answer = replace(prediction, context=context, scores={})
    for one in METRICS:
        if eval_set in one.eval_sets and (found := one.score(answer)) is not None:
            for key, value in found.items() if isinstance(found, Mapping) else [("", found)]:
                answer.scores[one.name.replace("*", key)] = float(value)
    return answer


def compare(base: Sequence[Prediction], adapter: Sequence[Prediction], **details: Any) -> Scores:
    """A metric is the mean over the rows that it applies to. `details` are further fields."""
    gains = gains_of(base, adapter)
    counts = Counter(name for row in adapter for name in row.scores)
    rows, scored = {one.example.row for one in adapter}, counts["exact_match"]
    if len(rows) < len(adapter):
        details["turns"] = len(adapter)
    if few := [name for name in gains if 2 * counts[name] < scored]:
        details["few_rows"] = few
    if control := _over_other_references(adapter):
        details["over_other_references"] = control
    return Scores(
        rows=len(rows),
        base=means_of(base),
        adapter=means_of(adapter),
        gain=gains,
        confusions=Confusions(base=_confusions(base), adapter=_confusions(adapter)),
        **details,
    )


def gains_of(before: Sequence[Prediction], after: Sequence[Prediction]) -> dict[str, Gain]:
    gains = {}
    for name in _names(after):
        pairs = [
            (b.scores[name], a.scores[name], _weight(a, name), a.example.row)
            for b, a in zip(before, after, strict=True)
            if name in b.scores and name in a.scores
        ]
        if pairs:
            gains[name] = grouped_gain(*zip(*pairs, strict=True))
    return gains


def _weight(row: Prediction, name: str) -> int:
    """The loss is a mean over tokens, as in validation."""
    return row.example.labelled_tokens if name == "loss" else 1


def _over_other_references(answers: Sequence[Prediction]) -> Gain | None:
    """chrF also rewards a mere style. Such answers fit other prompts' references as well as their own."""
    rows = [row for row in answers if "chrf" in row.scores]
    if len({tuple(row.references) for row in rows}) < max(FEWEST_FOR_CONTROL, len(rows) / 2):
        return None
    random.Random(0).shuffle(rows)
    others = [chrf_of(row.text, rows[place - 1].references) for place, row in enumerate(rows)]
    return paired_gain(others, [row.scores["chrf"] for row in rows])


def harm(change: float, name: str) -> float:
    """By how much that change of a metric is for the worse."""
    if metric(name).is_neutral:
        return 0
    return change if metric(name).lower_is_better else -change


def direction(gain: Gain | None, name: str) -> Literal["good", "bad", "plain"]:
    """Plain, unless the whole interval lies on one side."""
    if not gain or gain.low <= 0 <= gain.high or metric(name).is_neutral:
        return "plain"
    return "bad" if harm(gain.low, name) > 0 else "good"


def made_worse(gains: Mapping[str, Gain]) -> list[str]:
    return [name for name, gain in gains.items() if direction(gain, name) == "bad"]


def _names(rows: Sequence[Prediction]) -> list[str]:
    """In the order of `METRICS`, whichever row has them first."""
    names = dict.fromkeys(name for row in rows for name in row.scores)
    return sorted(names, key=lambda name: [m.name for m in METRICS].index(metric(name).name))


def means_of(rows: Sequence[Prediction]) -> dict[str, float]:
    means = {}
    for name in _names(rows):
        values = [(row.scores[name], _weight(row, name)) for row in rows if name in row.scores]
        means[name] = sum(v * weight for v, weight in values) / sum(w for _, w in values)
        if name == "accuracy":
            means["macro_f1"] = macro_f1([row.label for row in rows if row.label])
        key = name.removesuffix(".accuracy")
        if key != name and (pairs := [row.labels[key] for row in rows if key in row.labels]):
            means[f"{key}.macro_f1"] = macro_f1(pairs)
    return means


def _confusions(rows: Sequence[Prediction]) -> list[Confusion]:
    pairs = [each for row in rows for each in row.labels.items()]
    pairs += [(LABEL, row.label) for row in rows if row.label]
    wrong = Counter((key, *pair) for key, pair in pairs if pair[0] != pair[1])
    return [
        Confusion(field=key, expected=expected, given=given, count=count)
        for (key, expected, given), count in wrong.most_common(MOST_CONFUSIONS)
    ]
