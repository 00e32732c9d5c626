"""Sets the blind test from a config, has the pool answer it twice, and writes down the result."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data.tokens.splits import Split
from orchestrator.evaluation.answering import Answerer
from orchestrator.evaluation.eval_sets import regression_set, task_set
from orchestrator.evaluation.fitting import Fitter
from orchestrator.evaluation.gold import never_given, unplaced_keys
from orchestrator.evaluation.regression import Reply, made_worse, mark_general
from orchestrator.evaluation.scorer import load_scorer
from orchestrator.evaluation.scoring import Marked, Rubric, compare, mark
from orchestrator.files.atomic import write_atomically
from orchestrator.models.model import Model
from orchestrator.planning.hardware import Hardware
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.names import PREDICTIONS_FILE, REGRESSION_FILE
from orchestrator.runs.parts import TrainingAnswers
from orchestrator.runs.scores import Scores
from orchestrator.runs.tokens import SeenTokens

SIDES = ("base", "adapter")


class Evaluator:
    """Making one checks all that can be checked without a worker."""

    def __init__(
        self, config: Config, model: Model, test: Split, training: TrainingAnswers, seen: SeenTokens
    ) -> None:
        self._config, self._model = config, model
        self._training, self._fitter = training, Fitter(config, model)
        settings = config.blind_test
        required = (
            training.common_fields if settings.required_fields is None else settings.required_fields
        )
        scorer = load_scorer(settings.scorer) if settings.scorer else None
        self._rubric = Rubric(settings.fields, required, scorer)
        self._test = task_set(config, model, test, training.longest, seen)
        self._regression = regression_set(config, model, seen)
        self._unplaced = unplaced_keys(self._test.questions, self._rubric, training.fields)

    @property
    def unseen_rows(self) -> list[int]:
        return [question.row for question in self._test.questions]

    def check_memory(self, hardware: Hardware) -> None:
        for eval_set in filter(None, (self._test, self._regression)):
            self._fitter.check(eval_set, hardware)

    def evaluate(self, pool: WorkerPool, result: Path, staging: Path, folder: Path) -> Scores:
        """`result` is the run's adapter or model. Predictions are written into `folder`."""
        config, test = self._config, self._test
        answerer = Answerer(config, self._model, pool, staging)
        eval_sets = [eval_set for eval_set in (test, self._regression) if eval_set]
        # One model answers everything before the other, so that each is loaded once.
        replies = {
            (side, eval_set.file): answerer.replies(eval_set, weights)
            for side, weights in (("adapter", result), ("base", None))
            for eval_set in eval_sets
        }
        task = {side: replies[side, PREDICTIONS_FILE] for side in SIDES}
        # Before scoring too: a scorer that fails must not cost the answers.
        for eval_set in eval_sets:
            _write_answers(
                folder / eval_set.file, {side: replies[side, eval_set.file] for side in SIDES}
            )
        unscored = never_given(self._unplaced, (r.text for side in SIDES for r in task[side]))
        rubric = replace(self._rubric, unscored=unscored)
        marks = {
            side: [mark(r.question, r.text, r.cut_off, rubric) for r in task[side]]
            for side in SIDES
        }
        _write_answers(folder / PREDICTIONS_FILE, task, marks)
        scores = compare(
            marks["base"],
            marks["adapter"],
            seen_rows=test.seen_rows,
            unscored_fields=unscored,
            undecided={side: sum(reply.undecided for reply in task[side]) for side in SIDES},
            max_new_tokens=test.max_new_tokens,
            **answerer.setup,
        )
        self._warn_of_cuts(scores)
        if self._regression is None:
            (folder / REGRESSION_FILE).unlink(missing_ok=True)  # An earlier attempt's.
            return scores
        general = {side: replies[side, REGRESSION_FILE] for side in SIDES}
        marks = {
            side: mark_general(general[side], task[side], self._training.common_fields)
            for side in SIDES
        }
        _write_answers(folder / REGRESSION_FILE, general, marks)
        scores.regression = compare(
            marks["base"],
            marks["adapter"],
            seen_rows=self._regression.seen_rows,
            max_new_tokens=self._regression.max_new_tokens,
            data=self._regression.split.summary(),
        )
        scores.regression.worse = made_worse(scores.regression.gain)
        return scores

    def _warn_of_cuts(self, scores: Scores) -> None:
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


def _write_answers(
    path: Path, replies: dict[str, list[Reply]], marks: dict[str, list[Marked]] | None = None
) -> None:
    lines = []
    for row, question in enumerate(reply.question for reply in replies["base"]):
        line: dict[str, Any] = {
            "source": question.source,
            "row": question.row,
            "id": question.record.get("id"),
            "prompt": question.prompt,
            "reference": question.reference,
            "gold": question.gold,
            **{side: replies[side][row].text for side in SIDES},
        }
        if marks:
            line["scores"] = {side: marks[side][row].scores for side in SIDES}
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_atomically(path, "".join(lines))
