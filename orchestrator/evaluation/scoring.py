"""Scores answers by every metric, and sets one model's scores against the other's. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from orchestrator.evaluation.metrics import METRICS, metric
from orchestrator.evaluation.predictions import Prediction, ScoringContext
from orchestrator.evaluation.statistics import macro_f1, paired_gain
from orchestrator.runs.scores import Confusion, Confusions, Gain, Scores

SIDES = ("base", "adapter")
MOST_CONFUSIONS = 10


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
    gains = {}
    for name in _names(adapter):
        pairs = [
            (b.scores[name], a.scores[name])
            for b, a in zip(base, adapter, strict=True)
            if name in b.scores and name in a.scores
        ]
        if pairs:
            gains[name] = paired_gain(*zip(*pairs, strict=True))
    return Scores(
        rows=len(adapter),
        base=_means(base),
        adapter=_means(adapter),
        gain=gains,
        confusions=Confusions(base=_confusions(base), adapter=_confusions(adapter)),
        **details,
    )


def harm(change: float, name: str) -> float:
    """By how much that change of a metric is for the worse."""
    return change if metric(name).lower_is_better else -change


def direction(gain: Gain | None, name: str) -> Literal["good", "bad", "plain"]:
    """Plain, unless the whole interval lies on one side."""
    if not gain or gain.low <= 0 <= gain.high:
        return "plain"
    return "bad" if harm(gain.low, name) > 0 else "good"


def made_worse(gains: Mapping[str, Gain]) -> list[str]:
    return [name for name, gain in gains.items() if direction(gain, name) == "bad"]


def _names(rows: Sequence[Prediction]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.scores))


def _means(rows: Sequence[Prediction]) -> dict[str, float]:
    means = {}
    for name in _names(rows):
        values = [row.scores[name] for row in rows if name in row.scores]
        means[name] = sum(values) / len(values)
        key = name.removesuffix(".accuracy")
        if key != name and (pairs := [row.labels[key] for row in rows if key in row.labels]):
            means[f"{key}.macro_f1"] = macro_f1(pairs)
    return means


def _confusions(rows: Sequence[Prediction]) -> list[Confusion]:
    wrong = Counter(
        (key, *pair) for row in rows for key, pair in row.labels.items() if pair[0] != pair[1]
    )
    return [
        Confusion(field=key, expected=expected, given=given, count=count)
        for (key, expected, given), count in wrong.most_common(MOST_CONFUSIONS)
    ]
