"""Sets the blind test from a config, has the pool answer it twice, and writes down the result."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.blind.questions import read_questions
from orchestrator.blind.scorer import load_scorer
from orchestrator.blind.scoring import Rubric, compare, mark
from orchestrator.config.schema import Config
from orchestrator.data.splits import Split
from orchestrator.model import Model
from orchestrator.pool.pool import Pool
from orchestrator.run.files import link_or_copy, write_atomically
from orchestrator.run.jobs import answering
from orchestrator.terminal import Terminal
from trainers.events import Answer, Answered, Event
from trainers.job import AnswerJob, ModelSpec

PREDICTIONS_FILE = "predictions.jsonl"
SPARE_SHARE, SPARE_TOKENS = 0.25, 16


@dataclass(frozen=True)
class TrainingAnswers:
    """What the test takes its defaults from. Kept in the record, so `eval` needs no training data."""

    longest: int
    fields: list[str]
    common_fields: list[str]

    @classmethod
    def of(cls, train: Split) -> "TrainingAnswers":
        counts = train.counts
        mostly_json = 2 * counts.json_answers > counts.kept
        common = [name for name, n in counts.answer_fields.items() if n == counts.json_answers]
        return cls(counts.longest_answer, list(counts.answer_fields), common if mostly_json else [])


class Exam:
    """Making one checks all that can be checked without a worker."""

    def __init__(
        self,
        config: Config,
        model: Model,
        test: Split,
        training: TrainingAnswers,
        terminal: Terminal,
    ) -> None:
        self._config, self._model, self._test, self._terminal = config, model, test, terminal
        settings = config.blind_test
        required = (
            training.common_fields if settings.required_fields is None else settings.required_fields
        )
        scorer = load_scorer(settings.scorer) if settings.scorer else None
        self._rubric = Rubric(settings.fields, required, scorer)
        self._questions = read_questions(test, model.template)
        longest = max(training.longest, test.counts.longest_answer)
        self._max_new_tokens = (
            settings.max_new_tokens or int(longest * (1 + SPARE_SHARE)) + SPARE_TOKENS
        )
        self._check_fields(training)

    def _check_fields(self, training: TrainingAnswers) -> None:
        keys = dict.fromkeys(
            key for question in self._questions for key in question.expected_fields
        )
        for key in keys:
            if (name := self._rubric.answer_field(key)) not in training.fields:
                self._terminal.warn(
                    f"The test expects the field {name!r}, which no training answer has. If gold's "
                    f"{key!r} describes another field, say so: "
                    f"blind_test.fields.{key}.contained_in=FIELD, or .equals=FIELD."
                )
        for key in self._rubric.rules.keys() - keys.keys():
            self._terminal.warn(f"blind_test.fields.{key} is ignored: no test row expects it.")

    def take(self, pool: Pool, result: Path, staging: Path, folder: Path) -> dict[str, Any]:
        """`result` is the run's adapter or model. Predictions are written into `folder`."""
        config, template = self._config, self._model.template
        engine, layout = answering(config)
        pool.start(layout)
        job = AnswerJob(
            model=self._model.spec,
            engine=engine,
            adapter=None,
            prompts=link_or_copy(self._test.tokens, staging / "test.arrow"),
            stop_tokens=template.stop_tokens,
            max_new_tokens=self._max_new_tokens,
            batch=config.blind_test.batch,
        )
        if config.lora is None:
            whole = ModelSpec(
                result, dtype=job.model.dtype, trust_remote_code=job.model.trust_remote_code
            )
            tuned = replace(job, model=whole)
        else:
            tuned = replace(job, adapter=result)
        answers = {
            "adapter": self._answers(pool, tuned, "tuned"),
            "base": self._answers(pool, job, "base"),
        }
        lines: list[dict[str, Any]] = [
            {
                "source": question.source,
                "id": question.record.get("id"),
                "prompt": question.prompt,
                "reference": question.reference,
                "gold": question.gold,
                **{
                    side: template.decode(answers[side][row].tokens) for side in ("base", "adapter")
                },
            }
            for row, question in enumerate(self._questions)
        ]
        # Written before scoring too: a scorer that fails must not cost the answers.
        _write_lines(folder / PREDICTIONS_FILE, lines)
        marks = {
            side: [
                mark(question, line[side], answers[side][row].cut_off, self._rubric)
                for row, (question, line) in enumerate(zip(self._questions, lines, strict=True))
            ]
            for side in ("base", "adapter")
        }
        for row, line in enumerate(lines):
            line["scores"] = {side: marks[side][row].scores for side in marks}
        _write_lines(folder / PREDICTIONS_FILE, lines)
        return {
            **compare(marks["base"], marks["adapter"]),
            "max_new_tokens": self._max_new_tokens,
            "engine": engine.name,
            "workers": layout.world,
        }

    def _answers(self, pool: Pool, job: AnswerJob, side: str) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}
        with self._terminal.progress(f"blind test, {side} model", len(self._questions)) as advance:

            def collect(event: Event) -> None:
                if isinstance(event, Answered):
                    answers.update({answer.row: answer for answer in event.answers})
                    advance(len(answers), "")

            pool.run(job, collect)
        return answers


def _write_lines(path: Path, lines: list[dict[str, Any]]) -> None:
    write_atomically(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
