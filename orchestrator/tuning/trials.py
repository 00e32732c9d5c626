"""Takes a trial to its next rung. A trial is an ordinary run, which pauses there."""

import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator import events
from orchestrator.config.loading import load
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.files.atomic import copy_file, link_or_copy
from orchestrator.planning.fallback import Shortfall
from orchestrator.pool.pool import Pool
from orchestrator.runs.identity import begun_run, refuse_changes
from orchestrator.runs.parts import TrialOrigin
from orchestrator.runs.record import Record
from orchestrator.runs.resuming import mend_finished
from orchestrator.runs.sweep import Trial
from orchestrator.runs.tokens import is_whole, store_tokens
from orchestrator.training.attempt import Attempt, new_attempt
from orchestrator.training.inputs import Checker, Inputs
from orchestrator.training.micro_batch import shortfalls_in
from orchestrator.training.retries import Retries
from orchestrator.training.takeover import changed_inputs, take_over
from orchestrator.tuning.rungs import rescaled, rung_steps
from orchestrator.tuning.slots import NoWorkers, Slots
from orchestrator.tuning.space import Space, described
from orchestrator.tuning.sweep_state import Ledger


class Trials:
    def __init__(self, space: Space, ledger: Ledger) -> None:
        self._space, self._ledger = space, ledger
        self._checker, self._checking = Checker(), threading.Lock()
        self._base_validations: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._reference_steps = 0
        self._records: dict[int, Record] = {}
        self._shortfalls: dict[int, list[Shortfall]] = {}
        self.chosen_layout: dict[str, Any] = {}
        """What `parallel: auto` came to."""

    def inputs(self, trial: Trial) -> Inputs:
        """With the test set, which only the winner will see."""
        folder = self._ledger.folder_of(trial)
        place = {
            "output": folder.path.parent,
            "name": folder.path.name,
            "parallel.max_workers": None,
        }
        config = load(self._space.config_of(trial.params), {**place, **self.chosen_layout})
        with self._checking:
            return self._checker.check(config, begun_run(folder, config), folder)

    def recall(self) -> None:
        """Trials that have begun go first, so that the others get the tokens that they have."""
        for trial in self._ledger.trials:
            if trial.steps or self._ledger.folder_of(trial).last_saved_step():
                self.inputs(trial)
                record = self._ledger.folder_of(trial).read_record()
                if record and record.status != "failed":
                    self._shortfalls[trial.number] = shortfalls_in(record)

    def check_winner(self, trial: Trial, record: Record) -> Record:
        """Against the sweep's own record, which outlasts the trials' folders. Gives today's."""
        home = self._ledger.folder
        inputs = self._checker.check(self._space.config_of(trial.params), record, home)
        attempt = new_attempt(inputs, home)
        refuse_changes(changed_inputs(attempt, record), home.path)
        mend_finished(home, record, inputs.model.save_tokenizer)
        store_tokens(inputs.data, home, record)
        return attempt.record

    def check(self, trial: Trial) -> Inputs:
        """The first trial that is checked sets the rungs."""
        try:
            inputs = self.inputs(trial)
            attempt = new_attempt(inputs, self._ledger.folder_of(trial))
        except InputError as error:
            if not self._reference_steps:
                raise
            raise InputError(f"sweep.space, at {described(trial.params)}: {error}") from None
        if previous := begun_run(attempt.folder, inputs.config):
            refuse_changes(changed_inputs(attempt, previous), self._ledger.folder.path)
            self._note_base_validation(attempt)
        job, settings = attempt.job, self._space.settings
        trial.planned_steps = job.steps
        if not self._reference_steps:
            self._reference_steps = job.steps
            earliest = max(job.optimizer.warmup_steps + 1, settings.first_rung or 0)
            rungs = rung_steps(
                job.steps, job.eval_every, self._space.size, settings.reduction, earliest
            )
            self._ledger.rungs = rungs if settings.prune else []
        return inputs

    def refresh(self) -> None:
        """Brings the running trials' progress into the ledger."""
        for number in list(self._records):
            self._note_progress(self._ledger.trials[number - 1])

    def advance(self, trial: Trial, rung: int, slots: Slots) -> None:
        """Returns when the trial has ended or has its loss at that rung, which it may have already."""

        def reach() -> None:
            while not trial.finished and len(trial.rung_losses) <= rung:
                self._run_to(trial, rung, slots)
                self._put_down(trial)

        def on_retry(error: Exception, _pause: float) -> None:
            events.say(f"Trial {trial.number} will be tried again. {first_line(error)}")
            trial.status = "waiting"
            self._put_down(trial)

        retries, folder = (
            Retries(self._ledger.config.parallel.retries),
            self._ledger.folder_of(trial),
        )
        try:
            retries.run(reach, on_retry, folder.last_saved_step, _fault_of)
        except CancelledError:
            trial.status = "waiting"
        except NoWorkers:
            raise
        except (RunFailed, InputError) as error:
            record = self._records.get(trial.number)
            trial.status = "diverged" if record and record.ending == "diverged" else "failed"
            trial.error = record.error.message if record and record.error else str(error)
        finally:
            self._put_down(trial)

    def _put_down(self, trial: Trial) -> None:
        self._records.pop(trial.number, None)
        with suppress(OSError):  # The disk may be the cause.
            self._ledger.write()

    def _run_to(self, trial: Trial, rung: int, slots: Slots) -> None:
        trial.status = "waiting"
        inputs = self.inputs(trial)
        folder = self._ledger.folder_of(trial)
        with events.muted() as warnings:
            attempt = replace(new_attempt(inputs, folder), evaluator=None)
        job, rungs = attempt.job, self._ledger.rungs
        trial.planned_steps = until = job.steps
        if rung < len(rungs):
            until = rescaled(rungs[rung], self._reference_steps, job.steps, job.eval_every)

        def work(pool: Pool) -> None:
            trial.status = "running"
            known = self._base_validations.get(_base_of(attempt))
            attempt.job = replace(
                job, base_validation=known, label=f"{self._ledger.config.name}-{trial.number:03}"
            )
            attempt.others_shortfalls = self._shared_shortfalls()
            self._records[trial.number] = attempt.record
            try:
                # `advance` tries again, on whichever workers are free.
                with events.muted(), events.listening(warnings):
                    attempt.record.follow_warnings(warnings)
                    attempt.run(pool, until, restarts=False)
            finally:  # Before these workers take the next trial.
                self._note_base_validation(attempt)
                self._shortfalls[trial.number] = shortfalls_in(attempt.record)

        with folder.locked():
            finished = take_over(attempt)
            name = self._ledger.folder.path.name
            attempt.record.trial = TrialOrigin(sweep=name, number=trial.number, params=trial.params)
            stored = finished or folder.read_record()
            try:
                # A killed driver may not have noted that the trial got here.
                if stored and (
                    finished or (stored.status == "paused" and stored.last_step >= until)
                ):
                    self._records[trial.number] = stored
                else:
                    self._share_tokens(attempt)
                    slots.run(inputs, work)
            finally:
                self._note_progress(trial)
        for warning in warnings:
            events.warn(warning)
        record = self._records[trial.number]
        if record.status == "finished" or trial.steps >= until:
            validations = [line for line in folder.read_metrics() if 0 < line["step"] <= until]
            trial.rung_losses.append(
                min(line["val_loss"] for line in validations if "val_loss" in line)
            )
        trial.status = record.ending if record.ending and record.status == "finished" else "paused"

    def _shared_shortfalls(self) -> list[Shortfall]:
        """So that not every trial has to run out. One that no choice saved was at fault itself."""
        return [
            shortfall
            for trial in self._ledger.trials
            if trial.status != "failed"
            for shortfall in self._shortfalls.get(trial.number, ())
        ]

    def _share_tokens(self, attempt: Attempt) -> None:
        """So that the sweep holds one copy, and not one for each trial."""
        if not attempt.folder.record_file.exists():
            attempt.folder.write_record(attempt.record)
        for split in (attempt.inputs.data.train, attempt.inputs.data.validation):
            with self._checking:
                shared = self._ledger.folder.tokens(split.key)
                if not is_whole(shared, split.name, attempt.record):
                    copy_file(split.tokens, shared)
            if not is_whole(own := attempt.folder.tokens(split.name), split.name, attempt.record):
                link_or_copy(shared, own)

    def _note_progress(self, trial: Trial) -> None:
        if (record := self._records.get(trial.number)) and record.best:
            trial.steps = record.last_step
            trial.best_step, trial.best_val_loss = record.best.step, record.best.val_loss

    def _note_base_validation(self, attempt: Attempt) -> None:
        if first := attempt.folder.read_metrics()[:1]:
            self._base_validations.setdefault(_base_of(attempt), first[0])


def _fault_of(error: Exception) -> BaseException | None:
    """An attempt words its failure anew, and keeps the fault as its cause."""
    of_trial = isinstance(error, RunFailed | InputError) and not isinstance(error, NoWorkers)
    return (error.__cause__ or error) if of_trial else None


def _base_of(attempt: Attempt) -> tuple[Any, ...]:
    """All that decides step 0's validation: an untrained adapter changes nothing."""
    job = attempt.job
    return job.model, attempt.inputs.data.validation.key, job.lora is None, repr(job.engine)
