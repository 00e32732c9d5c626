"""Plans generation for an eval set's prompts, and refuses a blind test that cannot fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.evaluation.eval_sets import EvalSet
from orchestrator.models.model import Model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.generation.plan import GenerationPlan, plan_generation
from orchestrator.planning.hardware import GIB, Hardware
from orchestrator.planning.shape import ModelShape, shape_of
from trainers.generation.decoding_rules import shared_prefix


@dataclass(frozen=True)
class MemoryPlanner:
    config: Config
    model: Model

    @cached_property
    def shape(self) -> ModelShape:
        with events.muted():
            return shape_of(self.model.skeleton, lora_spec(self.config, self.model))

    def plan(
        self,
        prompts: Sequence[np.ndarray],
        new_tokens: int,
        hardware: Hardware,
        batch: int | None,
        **options: Any,
    ) -> GenerationPlan:
        """`batch` stands in for `blind_test.batch`. `options` are those of `plan_generation`."""
        settings = self.config.blind_test.model_copy(update={"batch": batch})
        return plan_generation(
            self.config.model_copy(update={"blind_test": settings}),
            self.shape,
            hardware,
            max(map(len, prompts)),
            max_new_tokens=new_tokens,
            prompts=len(prompts),
            shared_prefix=shared_prefix(prompts),
            **options,
        )

    def check(self, eval_set: EvalSet, hardware: Hardware, workers: int | None = None) -> None:
        """As for training, it only warns within the estimate's error, and on CPU."""
        if not eval_set.examples:
            return
        prompts = [example.prompt_tokens for example in eval_set.examples]
        batch = self.config.blind_test.batch
        plan = self.plan(prompts, eval_set.max_new_tokens, hardware, batch, workers=workers)
        if plan.fits is not False:
            return
        longest = eval_set.examples[int(np.argmax(list(map(len, prompts))))]
        needed, usable = plan.peak_bytes / GIB, (hardware.usable_bytes or 0) / GIB
        problem = (
            f"The {eval_set.title} needs about {needed:.1f} GiB on a worker, and one can use "
            f"{usable:.1f}. That is for batches of {plan.batch}, prompts of up to "
            f"{plan.load.prompt:,} tokens ({longest.source}), and {eval_set.max_new_tokens:,} new ones."
        )
        found = list(self._remedies(prompts, plan))
        advice = (
            f"It fits with {', or with '.join(found)}."
            if found
            else "Leave the longest prompts out, or take larger GPUs."
        )
        if plan.surely_too_large and self.config.parallel.check_memory:
            raise InputError(
                f"blind_test: {problem} {advice} Set parallel.check_memory=false to try anyway."
            )
        events.warn(f"{problem} It may run out of memory. {advice}")

    def _remedies(self, prompts: Sequence[np.ndarray], plan: GenerationPlan) -> Iterator[str]:
        """Only those that were planned, and fit."""

        def fits(new_tokens: int = plan.load.new_tokens, workers: int = plan.workers) -> bool:
            return bool(self.plan(prompts, new_tokens, plan.hardware, None, workers=workers).fits)

        auto = ["blind_test.batch=auto"] if self.config.blind_test.batch else []
        if auto and fits():
            yield from auto
            return
        more = range(plan.workers + 1, len(self.shape.layers) + 1)
        if workers := next((count for count in more if fits(workers=count)), None):
            yield " ".join([*auto, f"blind_test.workers={workers}"])
        shorter = (plan.load.new_tokens >> n for n in range(1, plan.load.new_tokens.bit_length()))
        if new_tokens := next(filter(fits, shorter), None):
            yield " ".join([*auto, f"blind_test.max_new_tokens={new_tokens}"])
