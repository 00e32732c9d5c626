"""Prepares the blind test, has base and adapter answer it, and writes down the scores."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data.tokens.splits import Split
from orchestrator.evaluation.eval_sets import EvalSet, regression_set, task_set
from orchestrator.evaluation.memory import MemoryPlanner
from orchestrator.evaluation.predictions import Prediction, ScoringContext, repeated_answers
from orchestrator.evaluation.predictor import Predictor
from orchestrator.evaluation.scoring import SIDES, RowScores, compare, made_worse, score_row
from orchestrator.evaluation.unknown_fields import never_given, unknown_keys
from orchestrator.evaluation.user_scorer import load_scorer
from orchestrator.files.atomic import write_atomically
from orchestrator.models.model import Model
from orchestrator.planning.hardware import Hardware
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.names import REGRESSION_FILE
from orchestrator.runs.parts import TrainingAnswers
from orchestrator.runs.scores import Scores
from orchestrator.runs.tokens import SeenTokens

Predictions = dict[str, list[Prediction]]
"""Of one eval set, by side."""


class Evaluator:
    """Making one checks all that can be checked without a worker."""

    def __init__(
        self, config: Config, model: Model, test: Split, training: TrainingAnswers, seen: SeenTokens
    ) -> None:
        self._training, self._planner = training, MemoryPlanner(config, model)
        settings = config.blind_test
        required = (
            training.common_fields if settings.required_fields is None else settings.required_fields
        )
        scorer = load_scorer(settings.scorer) if settings.scorer else None
        self._context = ScoringContext(settings.fields, required, scorer)
        self._test = task_set(config, model, test, training.longest, seen)
        self._regression = regression_set(config, model, seen)
        self._eval_sets = [eval_set for eval_set in (self._test, self._regression) if eval_set]
        self._unknown_keys = unknown_keys(self._test.examples, self._context, training.fields)

    @property
    def unseen_rows(self) -> list[int]:
        return [example.row for example in self._test.examples]

    def check_memory(self, hardware: Hardware) -> None:
        for eval_set in self._eval_sets:
            self._planner.check(eval_set, hardware)

    def evaluate(self, pool: WorkerPool, result: Path, staging: Path, folder: Path) -> Scores:
        """`result` is the run's adapter or model. Predictions are written into `folder`."""
        predictor = Predictor(self._planner, pool, staging)
        # One model answers everything before the other, so that each is loaded once.
        tuned = [predictor.predict(eval_set, result) for eval_set in self._eval_sets]
        base = [predictor.predict(eval_set, None) for eval_set in self._eval_sets]
        answered = [{"base": b, "adapter": a} for b, a in zip(base, tuned, strict=True)]
        # Before scoring too: a scorer that fails must not cost the answers.
        for eval_set, predictions in zip(self._eval_sets, answered, strict=True):
            _write_predictions(folder / eval_set.file, predictions)
        scores = self._score_test(answered[0], folder, predictor.setup)
        _warn_of_cuts(scores)
        if self._regression is None:
            (folder / REGRESSION_FILE).unlink(missing_ok=True)  # An earlier attempt's.
        else:
            scores.regression = self._score_regression(self._regression, folder, *answered)
        return scores

    def _score_test(self, test: Predictions, folder: Path, setup: dict[str, Any]) -> Scores:
        unscored = never_given(self._unknown_keys, (p.text for side in SIDES for p in test[side]))
        contexts = dict.fromkeys(SIDES, replace(self._context, unscored=unscored))
        undecided = {side: sum(one.undecided for one in test[side]) for side in SIDES}
        details = {"unscored_fields": unscored, "undecided": undecided, **setup}
        return _score(self._test, test, contexts, folder, details)

    def _score_regression(
        self, eval_set: EvalSet, folder: Path, test: Predictions, general: Predictions
    ) -> Scores:
        contexts = {
            side: ScoringContext(
                training_fields=self._training.common_fields,
                repeated=repeated_answers([*general[side], *test[side]]),
            )
            for side in SIDES
        }
        scores = _score(eval_set, general, contexts, folder, {"data": eval_set.split.summary()})
        scores.worse = made_worse(scores.gain)
        return scores


def _score(
    eval_set: EvalSet,
    predictions: Predictions,
    contexts: dict[str, ScoringContext],
    folder: Path,
    details: dict[str, Any],
) -> Scores:
    rows = {
        side: [score_row(one, contexts[side], eval_set.title) for one in predictions[side]]
        for side in SIDES
    }
    _write_predictions(folder / eval_set.file, predictions, rows)
    limit = eval_set.max_new_tokens
    return compare(**rows, seen_rows=eval_set.seen_rows, max_new_tokens=limit, **details)


def _warn_of_cuts(scores: Scores) -> None:
    if (undecided := scores.undecided).base or undecided.adapter:
        events.warn(
            f"{undecided.base:,} of the base's answers and {undecided.adapter:,} of the "
            "adapter's were cut off before they were right or wrong. Raise "
            "blind_test.max_new_tokens, with `raysft eval`."
        )
    elif cut := scores.adapter.get("cut_off"):
        events.warn(
            f"{cut:.0%} of the adapter's answers had not ended after "
            f"{scores.max_new_tokens} tokens (blind_test.max_new_tokens)."
        )


def _write_predictions(
    path: Path, predictions: Predictions, rows: dict[str, list[RowScores]] | None = None
) -> None:
    lines = []
    for index, example in enumerate(one.example for one in predictions["base"]):
        line: dict[str, Any] = {
            "source": example.source,
            "row": example.row,
            "id": example.record.get("id"),
            "prompt": example.prompt,
            "reference": example.reference,
            "gold": example.gold,
            **{side: predictions[side][index].raw_text for side in SIDES},
        }
        if rows:
            line["scores"] = {side: rows[side][index].scores for side in SIDES}
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_atomically(path, "".join(lines))
