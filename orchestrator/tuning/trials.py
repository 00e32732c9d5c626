"""What the driver does once for all trials, and hands to each: its checked run, and others' lessons."""

import threading
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.loading import load
from orchestrator.errors import InputError
from orchestrator.files.atomic import copy_file, copy_folder, link_or_copy
from orchestrator.models.model import Model
from orchestrator.planning.advice.fallback import Shortfall
from orchestrator.runs.identity import begun_run
from orchestrator.runs.parts import TrialOrigin
from orchestrator.runs.record import Record
from orchestrator.runs.row_losses import read_row_losses
from orchestrator.runs.sweep import Trial
from orchestrator.runs.tokens import is_whole
from orchestrator.training.attempt import Attempt, new_attempt
from orchestrator.training.inputs import Checker, Inputs
from orchestrator.training.micro_batch import shortfalls_in
from orchestrator.training.takeover import take_over
from orchestrator.tuning.policy import Order
from orchestrator.tuning.rungs import averaged_steps, rescaled
from orchestrator.tuning.space import Params
from orchestrator.tuning.sweep_state import SweepState
from trainers.events import Event, Measured
from trainers.job import ObjectiveSpec

Validation = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """A trial's way to its next rung."""

    until: int
    rows: int
    """How many validation rows it must have scored there, besides any validation."""
    attempt: Attempt | None
    """None if the run is there already: a killed driver may not have noted it."""
    warnings: events.Warnings
    by_ranking: bool


@dataclass
class _ModelOfTrial(Model):
    """Spares a trial's process from loading the tokenizer and settling its template again."""

    saved_tokenizer: Path

    def save_tokenizer(self, folder: Path) -> None:
        copy_folder(self.saved_tokenizer, folder)


class Trials:
    def __init__(self, state: SweepState) -> None:
        self._state = state
        self.checker, self._sharing = Checker(), threading.Lock()
        self._objective: ObjectiveSpec | None = None
        self._tokenizers: dict[tuple[Any, ...], Path] = {}
        self._base_validations: dict[tuple[Any, ...], Validation] = {}
        self._shortfalls: dict[int, list[Shortfall]] = {}
        self.validation_rows = 0
        """Known once a trial has been checked."""
        self.chosen_layout: dict[str, Any] = {}
        """What `parallel: auto` came to."""

    def inputs(self, number: int, params: Params) -> Inputs:
        """With the test set, which only the winner will see."""
        folder = self._state.folder_of(Trial.new(number, params))
        place = {"output": folder.path.parent, "name": folder.path.name}
        layout = {"parallel.max_workers": None, **self.chosen_layout}
        config = load(self._state.space.config_of(params), place | layout)
        with self._sharing:
            return self.checker.check(config, begun_run(folder, config), folder)

    def turn(self, trial: Trial, inputs: Inputs, order: Order) -> Turn:
        state = self._state
        assert state.rung_schedule is not None
        with events.muted() as warnings:
            attempt = new_attempt(inputs, folder := state.folder_of(trial))
        label = f"{state.config.name}-{trial.number:03}"
        job = replace(attempt.job, label=label, tells_row_losses=True)
        if state.space.by_ranking:
            options = job.objective.options | {"by_ranking": True}
            job = replace(job, objective=replace(job.objective, options=options))
        trial.planned_steps = until = job.steps
        if order.rung < len(state.rungs):
            rung, (steps, eval_every) = state.rungs[order.rung], state.rung_schedule
            until = rescaled(rung, steps, eval_every, job.steps, job.eval_every)
        averages = state.averages and job.lora and not job.engine.megatron and until < job.steps
        rows = order.rows if averages or not attempt.cadence.validates(until) else 0
        job = replace(
            job,
            rung_rows=range(read_row_losses(folder, until, at_rung=True).shape[1], rows),
            averaged_steps=averaged_steps(until) if averages else (),
        )
        with folder.locked():
            finished, stored = take_over(attempt), folder.read_record()
            paused_at = stored.last_step if stored and stored.status == "paused" else 0
            if finished or paused_at > until or (paused_at == until and not job.rung_rows):
                self.note_record(trial)
                return Turn(until, 0, None, warnings, state.space.by_ranking)
            origin = TrialOrigin(
                sweep=state.folder.path.name, number=trial.number, params=trial.params
            )
            attempt.record.join_sweep(origin)
            if stored is None:
                folder.write_record(attempt.record)
            self._share_tokens(attempt)
        inputs = replace(inputs, model=self._share_tokenizer(inputs.model))
        attempt = replace(attempt, inputs=inputs, job=job, evaluator=None)
        return Turn(until, rows, attempt, warnings, state.space.by_ranking)

    def refuse_another_objective(self, objective: ObjectiveSpec) -> None:
        self._objective = self._objective or objective
        if objective.name != self._objective.name:
            raise InputError("losses of different objectives cannot be compared. Sweep each alone.")

    def lessons(self, attempt: Attempt) -> tuple[Validation | None, list[Shortfall]]:
        """The base's validation, and what has run out of memory in trials that another choice saved."""
        saved = [trial for trial in self._state.trials if trial.status != "failed"]
        shortfalls = [met for trial in saved for met in self._shortfalls.get(trial.number, ())]
        return self._base_validations.get(_base_of(attempt)), shortfalls

    def note_event(self, trial: Trial, attempt: Attempt, event: Event) -> None:
        """For the leaderboard, until `note_record` says what has reached the disk."""
        if isinstance(event, Measured):
            trial.steps, loss = event.metrics["step"], event.metrics.get("val_loss")
            if loss is not None and (trial.best_val_loss is None or loss < trial.best_val_loss):
                trial.best_step, trial.best_val_loss = trial.steps, loss
                self._note_ranking(trial, [event.metrics])
            if trial.steps == 0:
                self._base_validations.setdefault(_base_of(attempt), event.metrics)

    def note_record(self, trial: Trial) -> None:
        if record := self._state.folder_of(trial).read_record():
            best, trial.steps = record.best, record.last_step
            trial.best_step, trial.best_val_loss = (
                (best.step, best.val_loss) if best else (None, None)
            )
            self._note_ranking(trial, self._state.folder_of(trial).read_metrics())
            self._shortfalls[trial.number] = shortfalls_in(record)

    def _note_ranking(self, trial: Trial, lines: list[Validation]) -> None:
        for line in lines if self._state.space.by_ranking else ():
            if line["step"] == trial.best_step and "val_loss" in line:
                trial.ranking_error = 1 - line["val_reward_accuracy"]

    def note_earlier_work(self, trial: Trial, attempt: Attempt, record: Record) -> None:
        """What an earlier driver left in the trial's folder."""
        for first in attempt.folder.read_metrics()[:1]:
            self._base_validations.setdefault(_base_of(attempt), first)
        self.note_record(trial)
        if record.status == "failed":
            del self._shortfalls[trial.number]

    def _share_tokens(self, attempt: Attempt) -> None:
        """So that the sweep holds one copy, and not one for each trial."""
        for split in (attempt.inputs.data.train, attempt.inputs.data.validation):
            with self._sharing:
                shared = self._state.folder.tokens(split.key)
                if not is_whole(shared, split.name, attempt.record):
                    copy_file(split.tokens, shared)
            if not is_whole(own := attempt.folder.tokens(split.name), split.name, attempt.record):
                link_or_copy(shared, own)

    def _share_tokenizer(self, model: Model) -> Model:
        with self._sharing:
            if (key := (model.spec, model.template.text)) not in self._tokenizers:
                model.save_tokenizer(folder := self._state.folder.staging / uuid.uuid4().hex)
                self._tokenizers[key] = folder
        return _ModelOfTrial(model.section, model.spec, self._tokenizers[key])


def _base_of(attempt: Attempt) -> tuple[Any, ...]:
    """All that decides step 0's validation: every trial's adapter starts as the same function."""
    job, beta = attempt.job, attempt.inputs.config.train.beta
    return job.model, attempt.inputs.data.validation.key, job.lora is None, repr(job.engine), beta
