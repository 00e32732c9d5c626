"""Has the pool answer an eval set's examples, with the base or with what training made of it."""

import math
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator import events
from orchestrator.evaluation.eval_sets import EvalSet, without_references
from orchestrator.evaluation.examples import write_tokens
from orchestrator.evaluation.memory import MemoryPlanner
from orchestrator.evaluation.predictions import Example, Prediction
from orchestrator.evaluation.tasks import NO_LABEL
from orchestrator.planning.generation.plan import GenerationPlan, Limits, after_running_out, wider
from orchestrator.planning.layout import Layout
from orchestrator.pool.protocol import WorkerPool
from orchestrator.templates.dialect import OPEN_THINKING
from orchestrator.templates.reasoning import THINK
from orchestrator.templates.replies import final_text, is_thinking
from trainers.events import Answer, Answered, Event, OutOfMemory
from trainers.job import AnswerJob, ModelSpec, Sampling

# A base may think where the data's answers do not, and their length would then decide the test.
THINKING_TOKENS = 2048
# Likewise it may work its way to a number, or talk its way to a label.
WORKING_TOKENS, TALKING_TOKENS = 512, 64
LAST_TOKENS = 16
WHOSE: dict[object, str] = {None: "base", "start": "starting"}


class Predictor:
    """It keeps one layout while that fits, so that a base is loaded once."""

    def __init__(
        self,
        planner: MemoryPlanner,
        pool: WorkerPool,
        staging: Path,
        sampling: Sampling | None = None,
    ) -> None:
        self._sampling = sampling or Sampling()
        self.config, self.model, self.pool = planner.config, planner.model, pool
        self._planner, self._staging, self._limits = planner, staging, Limits()
        self._layout = Layout(self.config.blind_test.workers or self.config.parallel.workers)
        self.setup: dict[str, Any] = {"engine": None, "workers": self._layout.world}
        """How the first prompts were answered, for the record."""

    def predict(self, eval_set: EvalSet, weights: Path | None) -> list[Prediction]:
        """`weights` is the run's adapter or model; None asks the base."""
        found = self.answer(eval_set, weights)
        room = {place: _room_wanted(one, eval_set) for place, one in enumerate(found)}
        for more in sorted(set(room.values()) - {0}):
            if not self.config.blind_test.max_new_tokens:
                places = [place for place, wanted in room.items() if wanted == more]
                examples = [without_references(found[place].example) for place in places]
                again = self._with_more_tokens(replace(eval_set, examples=examples), more, weights)
                for place, one in zip(places, again, strict=False):
                    changes: dict[str, Any] = {"raw_text": one.raw_text, "cut_off": one.cut_off}
                    found[place] = replace(found[place], **changes, had_room=True)
        return found

    def answer(
        self,
        eval_set: EvalSet,
        weights: Path | None,
        on_answers: Callable[[list[Prediction]], None] = lambda _: None,
    ) -> list[Prediction]:
        """Within the set's limit. `on_answers` gets each batch as it comes."""
        if not eval_set.examples:
            return []
        if self.setup["engine"] is None and (known := self.pool.survey()):
            self._planner.check(eval_set, known)
        self.pool.start(self._layout)
        self._planner.check(eval_set, self.pool.hardware, len(self.pool.workers))
        return self._generate(eval_set, weights, self.config.blind_test.batch, on_answers)

    def _with_more_tokens(
        self, eval_set: EvalSet, added: int, weights: Path | None
    ) -> list[Prediction]:
        """Nothing, where no more fit. Those answers then count as undecided, which is said."""
        prompts, limit = [one.prompt_tokens for one in eval_set.examples], eval_set.max_new_tokens
        longest, more = max(map(len, prompts)), limit + added
        if (more := min(more, (self.model.positions or longest + more) - longest)) <= limit:
            return []
        if batch := self.config.blind_test.batch:  # Fewer at once, to take no more memory.
            batch = max(1, batch * (longest + limit) // (longest + more))
        if self._plan(prompts, more, batch).fits is False and self.pool.hardware.on_gpu:
            return []
        return self._generate(
            replace(eval_set, max_new_tokens=more), weights, batch, lambda _: None
        )

    def _plan(
        self, prompts: list[np.ndarray], new_tokens: int, batch: int | None
    ) -> GenerationPlan:
        options = {"workers": len(self.pool.workers), "limits": self._limits}
        return self._planner.plan(prompts, new_tokens, self.pool.hardware, batch, **options)

    def _generate(
        self,
        eval_set: EvalSet,
        weights: Path | None,
        batch: int | None,
        on_answers: Callable[[list[Prediction]], None],
    ) -> list[Prediction]:
        """What was answered before memory ran out is not asked again."""
        found: dict[int, Prediction] = {}
        examples, label = (
            eval_set.examples,
            f"{eval_set.title}, {WHOSE.get(weights and weights.name, 'tuned')} model",
        )
        with events.progress(label, len(examples)) as advance:

            def collect(places: list[int], event: Event) -> None:
                if isinstance(event, Answered):
                    asked = [(places[answer.row], answer) for answer in event.answers]
                    new = {place: self._prediction(examples[place], one) for place, one in asked}
                    found.update(new)
                    on_answers(list(new.values()))
                    advance(len(found), "")

            while places := [place for place in range(len(examples)) if place not in found]:
                self.pool.start(self._layout)
                left = [examples[place] for place in places]
                plan = self._plan(
                    [one.prompt_tokens for one in left], eval_set.max_new_tokens, batch
                )
                self._limits = replace(self._limits, stages=plan.stages)
                # Nodes keep their copies by name, so each file has its own.
                file = write_tokens(self._staging / f"prompts-{uuid.uuid4().hex[:12]}.arrow", left)
                job = self._job(plan, file, weights)
                try:
                    self.pool.run(job, partial(collect, places))
                except OutOfMemory as error:
                    self._choose_again(plan, error)
                    continue
                if self.setup["engine"] is None:
                    self.setup = {"engine": job.engine.name, **plan.summary()}
        return [found[place] for place in range(len(examples))]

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
            sampling=self._sampling,
        )

    def _prediction(self, example: Example, answer: Answer) -> Prediction:
        count, losses = example.labelled_tokens, answer.losses
        finite = count and math.isfinite(sum(losses))
        loss = sum(losses[: len(example.sequences)]) / count if finite else None
        log_probs = (-losses[0], -losses[1]) if finite and example.rejected else None
        text = self._text(example.prompt_tokens, answer)
        return Prediction(example, text, answer.cut_off, loss=loss, log_probs=log_probs)

    def _text(self, prompt: np.ndarray, answer: Answer) -> str:
        """Reasoning that the prompt opened, and that never ended, must not pass for an answer."""
        decode = self.model.template.decode
        text = decode(answer.tokens)
        opened = OPEN_THINKING.search(decode(prompt[-LAST_TOKENS:]))
        unended = opened and answer.cut_off and is_thinking(THINK + text)
        return opened[0] + text if opened and unended else text


def _room_wanted(answer: Prediction, eval_set: EvalSet) -> int:
    """How many more tokens an answer that was cut off should get, for a fair comparison."""
    task = eval_set.task
    if not answer.cut_off:
        return 0
    if is_thinking(answer.raw_text):
        return THINKING_TOKENS
    if task.has_values:
        return WORKING_TOKENS
    unnamed = task.labels and task.label_in(final_text(answer.raw_text)) == NO_LABEL
    return TALKING_TOKENS if unnamed else 0
