"""Prepares the blind test, has base and adapter answer it, and writes down the scores."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data.tokens.splits import Split
from orchestrator.evaluation.eval_sets import EvalSet, regression_set, task_set
from orchestrator.evaluation.judge import Judgement
from orchestrator.evaluation.memory import MemoryPlanner
from orchestrator.evaluation.pairs import with_rankings
from orchestrator.evaluation.predictions import Prediction, ScoringContext, repeated_answers
from orchestrator.evaluation.predictor import Predictor
from orchestrator.evaluation.scoring import SIDES, compare, made_worse, score_row
from orchestrator.evaluation.unknown_fields import never_given, unknown_keys
from orchestrator.evaluation.user_scorer import load_scorer
from orchestrator.files.atomic import write_atomically
from orchestrator.models.model import Model
from orchestrator.planning.hardware import Hardware
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.names import JUDGE_FILE, REGRESSION_FILE
from orchestrator.runs.parts import TrainingAnswers
from orchestrator.runs.scores import Scores
from orchestrator.templates.tool_calls import CallSyntax

Predictions = dict[str, list[Prediction]]
"""Of one eval set, by side."""
START = "start"


class Evaluator:
    """Making one checks all that can be checked without a worker."""

    def __init__(
        self,
        config: Config,
        model: Model,
        test: Split,
        training: TrainingAnswers,
        seen: Sequence[Path],
    ) -> None:
        self._config = config
        self._planner, self._judge = MemoryPlanner(config, model), config.blind_test.judge
        self.test = task_set(config, model, test, training.longest, seen)
        self.context = scoring_context(config, model, self.test, training)
        self._regression = regression_set(config, model, seen)
        self._eval_sets = [eval_set for eval_set in (self.test, self._regression) if eval_set]
        self._unknown_keys = unknown_keys(self.test.examples, self.context, training.fields)

    @property
    def unseen_rows(self) -> list[int]:
        return sorted({example.row for example in self.test.examples})

    def check_memory(self, hardware: Hardware) -> None:
        for eval_set in self._eval_sets:
            self._planner.check(eval_set, hardware)

    def evaluate(self, pool: WorkerPool, result: Path, run: RunFolder, folder: Path) -> Scores:
        """`result` is the run's adapter or model. Predictions are written into `folder`."""
        predictor = Predictor(self._planner, pool, run.staging)
        answers: dict[str, Predictions] = {eval_set.file: {} for eval_set in self._eval_sets}
        test = answers[self.test.file]
        if self._config.model.adapter:
            test[START] = predictor.predict(self.test, run.start)
        # One model answers everything before the other, so that each is loaded once.
        for side, weights in (("adapter", result), ("base", None)):
            for eval_set in self._eval_sets:
                answers[eval_set.file][side] = predictor.predict(eval_set, weights)
        for file, predictions in answers.items():  # A scorer that fails must not cost the answers.
            _write_predictions(folder / file, predictions)

        reference = test.get(START, test["base"])
        for side, own in test.items():
            test[side] = with_rankings(
                own, reference if side == "adapter" else own, self._config.train.objective
            )
        repeated = {
            side: repeated_answers(one for each in answers.values() for one in each[side])
            for side in SIDES
        }

        def score(eval_set: EvalSet, context: ScoringContext, **details: Any) -> Scores:
            asked, rows = answers[eval_set.file], {}
            for side in SIDES:
                own = replace(context, repeated=repeated[side])
                rows[side] = [score_row(one, own, eval_set.title) for one in asked[side]]
            _write_predictions(folder / eval_set.file, asked | rows)
            limit = eval_set.max_new_tokens
            return compare(**rows, seen_rows=eval_set.seen_rows, max_new_tokens=limit, **details)

        unscored = never_given(self._unknown_keys, (p.text for side in SIDES for p in test[side]))
        context = replace(self.context, unscored=unscored)
        test["base"], test["adapter"], details = self._judged(test["base"], test["adapter"], run)
        scores = score(self.test, context, unscored_fields=unscored, **details, **predictor.setup)
        if test.get(START):
            *sides, details = self._judged(test[START], test["adapter"], run)
            before, after = (
                [score_row(one, context, self.test.title) for one in side] for side in sides
            )
            scores.start = compare(before, after, seen_rows=self.test.seen_rows, **details)
        _warn_of_cuts(scores)
        if (general := self._regression) is None:
            (folder / REGRESSION_FILE).unlink(missing_ok=True)  # An earlier attempt's.
        else:
            # The user's rules and scorer describe the task, and not the general prompts.
            context = ScoringContext(training_fields=self.context.training_fields)
            scores.regression = score(general, context, data=general.split.summary())
            scores.regression.worse = made_worse(scores.regression.gain)
        return scores

    def _judged(
        self, before: list[Prediction], after: list[Prediction], run: RunFolder
    ) -> tuple[list[Prediction], list[Prediction], dict[str, Any]]:
        """Both with any judge's votes, and what their scores should say of that and of cut answers."""
        cut = (
            sum(replace(one, context=self.context).undecided for one in own)
            for own in (before, after)
        )
        details: dict[str, Any] = {"undecided": dict(zip(SIDES, cut, strict=True))}
        if self._judge and after:
            judgement = Judgement(self._judge, run.path / JUDGE_FILE)
            before, after, details["judge"] = judgement.compare(before, after)
        return before, after, details


def scoring_context(
    config: Config, model: Model, test: EvalSet, training: TrainingAnswers
) -> ScoringContext:
    settings, common = config.blind_test, training.common_fields
    has_tools = any(example.tools or example.calls_a_tool for example in test.examples)
    return ScoringContext(
        settings.fields,
        common if settings.required_fields is None else settings.required_fields,
        load_scorer(settings.scorer) if settings.scorer else None,
        training_fields=common,
        task=test.task,
        syntax=CallSyntax.of(model.template) if has_tools else CallSyntax(),
    )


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


def _write_predictions(path: Path, predictions: Predictions) -> None:
    lines = []
    for place, (base, adapter) in enumerate(
        zip(predictions["base"], predictions["adapter"], strict=True)
    ):
        example = base.example
        line: dict[str, Any] = {
            "source": example.source,
            "row": example.row,
            "id": example.record.get("id"),
            "prompt": example.prompt,
            "reference": example.reference,
            "gold": example.gold,
            "base": base.raw_text,
            "adapter": adapter.raw_text,
        }
        if START in predictions:
            line[START] = predictions[START][place].raw_text
        if example.other_references:
            line["references"] = example.references
        if base.scores:
            line["scores"] = {"base": base.scores, "adapter": adapter.scores}
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_atomically(path, "".join(lines))
