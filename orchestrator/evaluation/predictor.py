"""Has the pool answer an eval set's examples, with the base or with what training made of it."""

import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator import events
from orchestrator.evaluation.eval_sets import EvalSet
from orchestrator.evaluation.memory import MemoryPlanner
from orchestrator.evaluation.predictions import Example, Prediction
from orchestrator.planning.generation.plan import GenerationPlan, Limits, after_running_out, wider
from orchestrator.planning.layout import Layout
from orchestrator.pool.protocol import WorkerPool
from orchestrator.templates.dialect import OPEN_THINKING
from orchestrator.templates.reasoning import THINK
from orchestrator.templates.replies import is_thinking
from trainers.events import Answer, Answered, Event, OutOfMemory
from trainers.job import AnswerJob, ModelSpec

# A base may think where the data's answers do not, and their length would then decide the test.
THINKING_TOKENS = 2048
LAST_TOKENS = 16


class Predictor:
    """It keeps one layout while that fits, so that a base is loaded once."""

    def __init__(self, planner: MemoryPlanner, pool: WorkerPool, staging: Path) -> None:
        self.config, self.model, self.pool = planner.config, planner.model, pool
        self._planner, self._staging, self._limits = planner, staging, Limits()
        self._layout = Layout(self.config.blind_test.workers or self.config.parallel.workers)
        self.setup: dict[str, Any] = {"engine": None, "workers": self._layout.world}
        """How the first prompts were answered, for the record."""

    def predict(self, eval_set: EvalSet, weights: Path | None) -> list[Prediction]:
        """`weights` is the run's adapter or model; None asks the base."""
        if not eval_set.examples:
            return []
        if self.setup["engine"] is None and (known := self.pool.survey()):
            self._planner.check(eval_set, known)
        self.pool.start(self._layout)
        self._planner.check(eval_set, self.pool.hardware, len(self.pool.workers))
        settings, limit = self.config.blind_test, eval_set.max_new_tokens
        found = self._generate(eval_set, eval_set.examples, weights, limit, settings.batch)
        thinking = [p.example for p in found.values() if p.cut_off and is_thinking(p.raw_text)]
        if thinking and not settings.max_new_tokens:
            found |= self._with_more_tokens(eval_set, thinking, weights)
        return list(found.values())

    def _with_more_tokens(
        self, eval_set: EvalSet, examples: list[Example], weights: Path | None
    ) -> dict[int, Prediction]:
        """Nothing, where no more fit. Those answers then count as undecided, which is said."""
        prompts, limit = eval_set.prompts(examples), eval_set.max_new_tokens
        longest, more = max(map(len, prompts)), limit + THINKING_TOKENS
        if (more := min(more, (self.model.positions or longest + more) - longest)) <= limit:
            return {}
        if batch := self.config.blind_test.batch:  # Fewer at once, to take no more memory.
            batch = max(1, batch * (longest + limit) // (longest + more))
        if self._plan(prompts, more, batch).fits is False and self.pool.hardware.on_gpu:
            return {}
        return self._generate(eval_set, examples, weights, more, batch)

    def _plan(
        self, prompts: list[np.ndarray], new_tokens: int, batch: int | None
    ) -> GenerationPlan:
        options = {"workers": len(self.pool.workers), "limits": self._limits}
        return self._planner.plan(prompts, new_tokens, self.pool.hardware, batch, **options)

    def _generate(
        self,
        eval_set: EvalSet,
        examples: list[Example],
        weights: Path | None,
        new_tokens: int,
        batch: int | None,
    ) -> dict[int, Prediction]:
        """By row, in their order. What was answered before memory ran out is not asked again."""
        found: dict[int, Prediction] = {}
        label = f"{eval_set.title}, {'tuned' if weights else 'base'} model"
        with events.progress(label, len(examples)) as advance:

            def collect(asked: list[Example], prompts: list[np.ndarray], event: Event) -> None:
                if isinstance(event, Answered):
                    for answer in event.answers:
                        example, text = asked[answer.row], self._text(prompts[answer.row], answer)
                        found[example.row] = Prediction(example, text, answer.cut_off)
                    advance(len(found), "")

            while left := [example for example in examples if example.row not in found]:
                self.pool.start(self._layout)
                plan = self._plan(prompts := eval_set.prompts(left), new_tokens, batch)
                self._limits = replace(self._limits, stages=plan.stages)
                job = self._job(plan, self._staged(eval_set, left), weights)
                try:
                    self.pool.run(job, partial(collect, left, prompts))
                except OutOfMemory as error:
                    self._choose_again(plan, error)
                    continue
                if self.setup["engine"] is None:
                    self.setup = {"engine": job.engine.name, **plan.summary()}
        return {example.row: found[example.row] for example in examples}

    def _choose_again(self, plan: GenerationPlan, error: OutOfMemory) -> None:
        loading = error.doing == "loading the model"
        limits = wider(plan) if loading else after_running_out(plan, self._limits, self.config)
        if limits is None:
            raise error
        change = "less at once" if limits.halvings else "more workers for a copy of the model"
        events.warn(
            f"Out of memory while {error.doing} for the blind test, in batches of {plan.batch} on "
            f"{plan.ranks_per_copy} of the workers. It goes on with {change}."
        )
        self._limits = limits
        self.pool.release()

    def _job(self, plan: GenerationPlan, prompts: Path, weights: Path | None) -> AnswerJob:
        model, adapter = self.model.spec, weights
        if weights and self.config.lora is None:
            model = ModelSpec(weights, dtype=model.dtype, trust_remote_code=model.trust_remote_code)
            adapter = None
        return AnswerJob(
            model=model,
            engine=plan.engine(self.config),
            adapter=adapter,
            prompts=prompts,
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

    def _staged(self, eval_set: EvalSet, examples: list[Example]) -> Path:
        """A token file of these rows alone. Nodes keep their copies by name, so each has its own."""
        table = pa.ipc.open_file(pa.memory_map(str(eval_set.split.tokens))).read_all()
        path = self._staging / f"prompts-{uuid.uuid4().hex[:12]}.arrow"
        path.parent.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_file(str(path), table.schema) as file:
            file.write_table(table.take([example.row for example in examples]))
        return path
