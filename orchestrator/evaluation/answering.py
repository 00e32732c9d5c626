"""Has the pool answer an eval set's questions, with the base or with what training made of it."""

import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.evaluation.eval_sets import EvalSet
from orchestrator.evaluation.fitting import Fitter, prompts_of
from orchestrator.evaluation.regression import Reply
from orchestrator.evaluation.scoring import Question
from orchestrator.models.model import Model
from orchestrator.planning.answering import AnsweringPlan, Limits, after_running_out, wider
from orchestrator.planning.layout import Layout
from orchestrator.pool.protocol import WorkerPool
from orchestrator.templates.dialect import OPEN_THINKING, THINK
from orchestrator.templates.replies import is_thinking
from trainers.events import Answer, Answered, Event, OutOfMemory
from trainers.job import AnswerJob, ModelSpec

# A base may think where the data's answers do not, and their length would then decide the test.
THINKING_TOKENS = 2048
LAST_TOKENS = 16


class Answerer:
    """It keeps one layout while that fits, so that a base is loaded once."""

    def __init__(self, config: Config, model: Model, pool: WorkerPool, staging: Path) -> None:
        self.config, self.model, self.pool = config, model, pool
        self.staging = staging
        self._fitter, self._limits = Fitter(config, model), Limits()
        self.setup: dict[str, Any] = {"engine": None, "workers": self._workers}
        """How the first prompts were answered, for the record."""

    @property
    def _workers(self) -> int:
        return self.config.blind_test.workers or self.config.parallel.workers

    def replies(self, eval_set: EvalSet, weights: Path | None) -> list[Reply]:
        """`weights` is the run's adapter or model; None asks the base."""
        if not eval_set.questions:
            return []
        if self.setup["engine"] is None and (known := self.pool.survey()):
            self._fitter.check(eval_set, known)
        self.pool.start(Layout(self._workers))
        self._fitter.check(eval_set, self.pool.hardware, len(self.pool.workers))
        config, room = self.config, eval_set.max_new_tokens
        replies = self._ask(eval_set, eval_set.questions, weights, room, config)
        thinking = [r.question for r in replies if r.cut_off and is_thinking(r.text)]
        if not thinking or config.blind_test.max_new_tokens:
            return replies
        prompts = prompts_of(eval_set, thinking)
        longest, more = max(map(len, prompts)), room + THINKING_TOKENS
        if (more := min(more, (self.model.positions or longest + more) - longest)) <= room:
            return replies
        if batch := config.blind_test.batch:  # Fewer at once, so that they take no more memory.
            fewer = {"batch": max(1, batch * (longest + room) // (longest + more))}
            settings = config.blind_test.model_copy(update=fewer)
            config = config.model_copy(update={"blind_test": settings})
        if self._plan(prompts, more, config).fits is False and self.pool.hardware.on_gpu:
            return replies  # They count as undecided, which is said.
        again = {r.question.row: r for r in self._ask(eval_set, thinking, weights, more, config)}
        return [again.get(reply.question.row, reply) for reply in replies]

    def _plan(self, prompts: list[np.ndarray], room: int, config: Config) -> AnsweringPlan:
        options = {"config": config, "workers": len(self.pool.workers), "limits": self._limits}
        return self._fitter.plan(prompts, room, self.pool.hardware, **options)

    def _ask(
        self,
        eval_set: EvalSet,
        questions: list[Question],
        weights: Path | None,
        room: int,
        config: Config,
    ) -> list[Reply]:
        """What was answered before memory ran out is not asked again."""
        replies: dict[int, Reply] = {}
        label = f"{eval_set.title}, {'tuned' if weights else 'base'} model"
        with events.progress(label, len(questions)) as advance:

            def collect(asked: list[Question], prompts: list[np.ndarray], event: Event) -> None:
                if isinstance(event, Answered):
                    for answer in event.answers:
                        question, text = asked[answer.row], self._text(prompts[answer.row], answer)
                        replies[question.row] = Reply(question, text, answer.cut_off)
                    advance(len(replies), "")

            while left := [question for question in questions if question.row not in replies]:
                self.pool.start(Layout(self._workers))
                plan = self._plan(prompts := prompts_of(eval_set, left), room, config)
                self._limits = replace(self._limits, stages=plan.stages)
                job = self._job(plan, eval_set, left, weights)
                try:
                    self.pool.run(job, partial(collect, left, prompts))
                except OutOfMemory as error:
                    self._choose_again(plan, config, error)
                    continue
                if self.setup["engine"] is None:
                    self.setup = {"engine": job.engine.name, **plan.summary()}
        return [replies[question.row] for question in questions]

    def _choose_again(self, plan: AnsweringPlan, config: Config, error: OutOfMemory) -> None:
        loading = error.doing == "loading the model"
        limits = wider(plan) if loading else after_running_out(plan, self._limits, config)
        if limits is None:
            raise error
        change = "less at once" if limits.halvings else "more workers for a copy of the model"
        events.warn(
            f"Out of memory while {error.doing} for the blind test, in batches of {plan.batch} on "
            f"{plan.ranks_per_copy} of the workers. It goes on with {change}."
        )
        self._limits = limits
        self.pool.release()

    def _job(
        self,
        plan: AnsweringPlan,
        eval_set: EvalSet,
        questions: list[Question],
        weights: Path | None,
    ) -> AnswerJob:
        model, adapter = self.model.spec, weights
        if weights and self.config.lora is None:
            model = ModelSpec(weights, dtype=model.dtype, trust_remote_code=model.trust_remote_code)
            adapter = None
        return AnswerJob(
            model=model,
            engine=plan.engine(self.config),
            adapter=adapter,
            prompts=self._staged(eval_set.split.tokens, [question.row for question in questions]),
            stop_tokens=self.model.template.stop_tokens,
            max_new_tokens=plan.load.new_tokens,
            batch=plan.batch,
            prefill_tokens=plan.load.prefill_tokens,
            larger_batches=plan.larger_batches,
        )

    def _text(self, prompt: np.ndarray, answer: Answer) -> str:
        """Reasoning that the prompt opened, and that never ended, must not pass for an answer."""
        decode = self.model.template.decode
        text = decode(answer.tokens)
        opened = OPEN_THINKING.search(decode(prompt[-LAST_TOKENS:]))
        unended = opened and answer.cut_off and is_thinking(THINK + text)
        return opened[0] + text if opened and unended else text

    def _staged(self, tokens: Path, rows: list[int]) -> Path:
        """A token file of these rows alone. Nodes keep their copies by name, so each has its own."""
        table = pa.ipc.open_file(pa.memory_map(str(tokens))).read_all().take(rows)
        path = self.staging / f"prompts-{uuid.uuid4().hex[:12]}.arrow"
        path.parent.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_file(str(path), table.schema) as file:
            file.write_table(table)
        return path
