"""The one training loop, for every engine and objective: it steps, validates, saves and stops."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainers.batching.order import rows_of_step, steps_per_epoch
from trainers.batching.tokens import TokenFile
from trainers.events import Ending, Measured, Outcome, PauseAsked, Report, Saved
from trainers.job import TrainJob
from trainers.memory_use import peak_bytes
from trainers.out_of_memory import explained
from trainers.schedule import Cadence, learning_rate
from trainers.stepper import Step, Stepper

VALIDATION_WINDOW = 4096
"""Rows are balanced over the ranks this many at a time."""


class Loop:
    def __init__(self, job: TrainJob, stepper: Stepper, report: Report) -> None:
        self._job, self._stepper, self._report = job, stepper, report
        self._ranks, self._objective = stepper.ranks, stepper.objective
        self._train = TokenFile(job.train_tokens)
        self._validation = TokenFile(job.validation_tokens)
        self._cadence = Cadence(job.steps, job.eval_every, job.patience, job.until_step)
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def run(self, pause_asked: PauseAsked) -> Outcome:
        with explained(self._job, self._ranks.device, "training"):
            outcome = self.begin()
            while outcome is None:
                outcome = self.advance(pause_asked)
            return outcome

    def begin(self) -> Outcome | None:
        """Restores the job, or validates its step 0. Like `advance`, it gives the outcome at the end."""
        if self._job.from_checkpoint is not None:
            self._stepper.restore(self._job.from_checkpoint)
        elif not self._validate_and_save():
            return self._outcome("diverged")
        return self._outcome_if_ended()

    def advance(self, pause_asked: PauseAsked) -> Outcome | None:
        """One step, with the validation and the checkpoint that are due after it."""
        job, progress = self._job, self._stepper.progress
        progress.step += 1
        rows = rows_of_step(progress.step, self._train.rows, job.global_batch, job.seed)
        metrics = self._step(progress.step, rows)
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            return self._outcome("diverged", tuple(rows))
        self._report(Measured(metrics))
        overdue = time.monotonic() - self._saved_at > (job.save_seconds or math.inf)
        pausing, overdue = self._ranks.any(pause_asked(), overdue)
        if pausing:
            self._cadence = replace(self._cadence, until_step=progress.step)
        if not self._validate_and_save(overdue):
            return self._outcome("diverged")
        return self._outcome_if_ended()

    def _outcome_if_ended(self) -> Outcome | None:
        ending = self._cadence.ending(self._stepper.progress)
        return None if ending is None else self._outcome(ending)

    def _outcome(self, ending: Ending, rows: tuple[int, ...] = ()) -> Outcome:
        self._wait_for_save()
        self._writer.shutdown()
        peak = max(self._ranks.gather(peak_bytes(self._ranks.device)))
        return Outcome(ending, self._stepper.progress.step, peak, rows)

    def _validate_and_save(self, overdue: bool = False) -> bool:
        """False if the validation loss isn't finite."""
        progress = self._stepper.progress
        if self._cadence.validates(progress.step):
            known = self._job.base_validation if progress.step == 0 else None
            metrics = {**known, "val_seconds": 0.0} if known else self._validate(progress.step)
            if not math.isfinite(metrics["val_loss"]):
                return False
            progress.record_validation(metrics["val_loss"])
            self._report(Measured(metrics))
        if overdue or self._cadence.saves(progress.step):
            self._wait_for_save()
            step, finish = progress.step, self._stepper.save()
            self._writing = self._writer.submit(lambda: self._report(Saved(step, finish())))
            self._saved_at = time.monotonic()
        elif self._writing and self._writing.done():
            self._wait_for_save()
        return True

    def _wait_for_save(self) -> None:
        """Raises what went wrong in it."""
        if self._writing:
            self._writing.result()
        self._writing = None

    def _step(self, number: int, rows: list[int]) -> dict[str, Any]:
        started = time.perf_counter()
        job, train = self._job, self._train
        seed = np.random.SeedSequence([job.seed, number, self._ranks.rank]).generate_state(1)[0]
        lr = learning_rate(number, job.steps, job.optimizer)
        step = Step(train, rows, self._objective.denominator(train, rows), lr, int(seed))
        result = self._stepper.step(step)
        return {
            "step": number,
            **self._objective.means(result.sums, step.denominator),
            "grad_norm": result.grad_norm,
            "lr": lr,
            "epoch": number / steps_per_epoch(train.rows, job.global_batch),
            "tokens": step.tokens,
            "labelled_tokens": train.labelled_in(rows),
            **result.extra,
            "memory_gib": peak_bytes(self._ranks.device) / 2**30,
            "step_seconds": time.perf_counter() - started,
        }

    @torch.no_grad()
    def _validate(self, step: int) -> dict[str, Any]:
        started = time.perf_counter()
        file, everything = self._validation, range(self._validation.rows)
        with explained(self._job, self._ranks.device, "validating"):
            parts = [
                self._stepper.score(file, everything[first : first + VALIDATION_WINDOW])
                for first in everything[::VALIDATION_WINDOW]
            ]
        *sums, rows = self._ranks.dp.sum(torch.stack(parts).sum(0)).tolist()
        means = self._objective.means(sums, self._objective.denominator(file, everything))
        return {
            "step": step,
            **{f"val_{name}": mean for name, mean in means.items()},
            "val_samples": int(rows),
            "val_seconds": time.perf_counter() - started,
        }
