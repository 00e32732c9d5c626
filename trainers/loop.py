"""The one training loop, for every engine and objective: it steps, validates, saves and stops.

It runs one job, or all the members of a shared one. Those that are furthest behind take the next step,
so a member joins when the others have come to its step, and leaves when it ends.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainers.batching.order import rows_of_step, steps_per_epoch
from trainers.batching.tokens import training_file
from trainers.events import Event, Measured, Notice, Outcome, PauseAsked, Report, Saved
from trainers.job import TrainJob
from trainers.kernels import compiled
from trainers.memory_use import peak_bytes
from trainers.out_of_memory import explained
from trainers.schedule import Cadence, learning_rate
from trainers.stepper import Step, Stepper, Trained
from trainers.validation import Validation, Validator


@dataclass
class _Member:
    number: int
    job: TrainJob
    trained: Trained
    cadence: Cadence
    diverged_on: tuple[int, ...] | None = None
    """The rows of the step in which it diverged, or none for a validation."""
    saved_at: float = field(default_factory=time.monotonic)
    writing: Future[None] | None = None

    @property
    def step(self) -> int:
        return self.trained.progress.step

    @property
    def outcome(self) -> Outcome | None:
        if self.diverged_on is not None:
            return Outcome("diverged", self.step, suspect_rows=self.diverged_on)
        ending = self.cadence.ending(self.trained.progress)
        return ending and Outcome(ending, self.step)

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self.saved_at > (self.job.save_seconds or math.inf)


class Loop:
    def __init__(self, jobs: Sequence[TrainJob], stepper: Stepper, report: Report) -> None:
        self._job, self._stepper, self._report = jobs[0], stepper, report
        self._ranks, self._objective = stepper.ranks, stepper.objective
        self._train, self._validator = training_file(self._job), Validator(self._job, stepper)
        self._members = [
            _Member(
                n, job, trained, Cadence(job.steps, job.eval_every, job.patience, job.until_step)
            )
            for n, (job, trained) in enumerate(zip(jobs, stepper.members, strict=True))
        ]
        self._writer = ThreadPoolExecutor(1)

    def run(self, pause_asked: PauseAsked) -> list[Outcome]:
        with explained(self._job, self._ranks.device, "training"):
            self._begin([member for member in self._members if not member.job.from_checkpoint])
            while going := [member for member in self._members if member.outcome is None]:
                earliest = min(member.step for member in going)
                stepped = self._step([member for member in going if member.step == earliest])
                pausing, slower, *overdue = self._ranks.any(
                    pause_asked(), bool(compiled.failures), *(m.overdue for m in stepped)
                )
                if slower:
                    self._warn_of_plain_code()
                for member in going if pausing else ():
                    member.cadence = replace(member.cadence, until_step=member.step)
                self._validate([m for m in stepped if m.cadence.validates(m.step)])
                for member, late in zip(stepped, overdue, strict=True):
                    self._save_if_due(member, late)
            self._score_rungs()
            for member in self._members:
                self._wait_for_save(member)
            self._writer.shutdown()
            peak = max(self._ranks.gather(peak_bytes(self._ranks.device)))
        outcomes = (member.outcome for member in self._members)
        return [replace(outcome, peak_memory_bytes=peak) for outcome in outcomes if outcome]

    def _begin(self, fresh: list[_Member]) -> None:
        """All members start as the same function, so step 0 is validated once for all."""
        known = next(filter(None, (member.job.base_validation for member in fresh)), None)
        for member in fresh:
            if known:
                self._note(member, Validation({**known, "val_seconds": 0.0}))
            else:
                (found,) = self._validator.validate([member.number], step=0)
                self._note(member, found)
                known = found.metrics
            self._save_if_due(member)

    def _step(self, members: list[_Member]) -> list[_Member]:
        """Gives those that have not diverged in it."""
        started, job, train = time.perf_counter(), self._job, self._train
        number = members[0].step + 1
        rows = rows_of_step(number, train.rows, job.global_batch, job.seed)
        seed = np.random.SeedSequence([job.seed, number, self._ranks.rank]).generate_state(1)[0]
        rates = {m.number: learning_rate(number, m.job.steps, m.job.optimizer) for m in members}
        step = Step(train, rows, self._objective.denominator(train, rows), rates, int(seed))
        results = self._stepper.step(step)
        counts = {
            "epoch": number / steps_per_epoch(train.rows, job.global_batch),
            "tokens": step.tokens,
            "labelled_tokens": train.labelled_in(rows),
        }
        costs = {
            "memory_gib": peak_bytes(self._ranks.device) / 2**30,
            "step_seconds": time.perf_counter() - started,
        }
        for member, result in zip(members, results, strict=True):
            member.trained.progress.step = number
            if member.trained.average:
                member.trained.average.note_step(number)
            metrics: dict[str, Any] = self._objective.means(result.sums, step.denominator)
            metrics |= {"grad_norm": result.grad_norm, "lr": rates[member.number]}
            if math.isfinite(metrics["loss"] + result.grad_norm):
                self._tell(
                    member, Measured({"step": number} | metrics | counts | result.extra | costs)
                )
            else:
                member.diverged_on = tuple(rows)
        return [member for member in members if member.diverged_on is None]

    def _warn_of_plain_code(self) -> None:
        """One rank without its kernels holds up all."""
        for message in sorted(set().union(*self._ranks.gather(compiled.failures))):
            self._report(Notice(message, warning=True))
        compiled.failures.clear()

    def _validate(self, members: list[_Member]) -> None:
        if members:
            found = self._validator.validate([m.number for m in members], members[0].step)
            for member, validation in zip(members, found, strict=True):
                self._note(member, validation)

    def _note(self, member: _Member, validation: Validation) -> None:
        if not math.isfinite(loss := validation.metrics["val_loss"]):
            member.diverged_on = ()
            return
        member.trained.progress.record_validation(loss)
        if validation.row_losses:
            self._tell(member, validation.row_losses)
        self._tell(member, Measured(validation.metrics))

    def _score_rungs(self) -> None:
        """This is no validation, so it changes neither a member's best step nor its patience."""
        waiting = defaultdict(list)
        for member in self._members:
            at_rung = member.step == member.job.until_step and member.diverged_on is None
            if at_rung and member.job.rung_rows:
                waiting[member.step, member.job.rung_rows].append(member)
                if member.trained.average:
                    member.trained.average.adopt()
        for (step, places), members in waiting.items():
            samples = self._validator.sample([member.number for member in members], step, places)
            for member, sample in zip(members, samples, strict=True):
                self._tell(member, replace(sample, at_rung=True))

    def _save_if_due(self, member: _Member, overdue: bool = False) -> None:
        if member.diverged_on is None and (overdue or member.cadence.saves(member.step)):
            self._wait_for_save(member)
            step, finish = member.step, member.trained.save()
            member.writing = self._writer.submit(lambda: self._tell(member, Saved(step, finish())))
            member.saved_at = time.monotonic()
        elif member.writing and member.writing.done():
            self._wait_for_save(member)

    def _wait_for_save(self, member: _Member) -> None:
        """Raises what went wrong in it."""
        if member.writing:
            member.writing.result()
        member.writing = None

    def _tell(self, member: _Member, event: Event) -> None:
        self._report(replace(event, member=member.number))
