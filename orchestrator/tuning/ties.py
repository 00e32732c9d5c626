"""Finds the trials that the validation rows cannot tell from the winner."""

from dataclasses import replace
from functools import partial

import numpy as np

from orchestrator import events
from orchestrator.runs.checkpoints import read_state
from orchestrator.runs.row_losses import add_row_losses, read_row_losses
from orchestrator.runs.sweep import Trial
from orchestrator.training.jobs import train_job
from orchestrator.training.retries import Retries
from orchestrator.tuning.groups import WorkerGroups
from orchestrator.tuning.racing import can_be_told_apart
from orchestrator.tuning.sweep_state import SweepState, ranked
from orchestrator.tuning.trials import Trials
from trainers.events import Event, RowLosses
from trainers.job import MicroBatchLimit


def note_ties(best: Trial, state: SweepState, trials: Trials, groups: WorkerGroups) -> None:
    """Each trial is taken at its best step, as that is what it would deliver."""
    others = [t for t in ranked(state.trials) if t.can_win and t.best_step and t is not best]
    rows_of = partial(_rows_at_best_step, state, trials, groups)
    if not others or (winners := rows_of(best)) is None:
        return
    known = {trial.number: rows for trial in others if (rows := rows_of(trial)) is not None}
    state.tied = [number for number, rows in known.items() if not can_be_told_apart(rows, winners)]
    if unknown := len(others) - len(known):
        events.say(
            f"{unknown} pruned trials kept neither rows' losses nor checkpoints, so none is tied."
        )


def _rows_at_best_step(
    state: SweepState, trials: Trials, groups: WorkerGroups, trial: Trial
) -> np.ndarray | None:
    """The first release kept no row's loss, so its trials are scored from their checkpoints."""
    folder, step, count = state.folder_of(trial), trial.best_step or 0, trials.validation_rows
    if read_row_losses(folder, step).shape[1] < count and read_state(folder, step):
        inputs = trials.inputs(trial.number, trial.params)
        with events.muted():
            job = replace(train_job(inputs, folder), staging=state.folder.staging)
        job = replace(job, rung_rows=range(count), micro_batch=MicroBatchLimit(sequences=1))

        def keep(event: Event) -> None:
            if isinstance(event, RowLosses):
                add_row_losses(folder, replace(event, at_rung=False))

        def score() -> None:
            with groups.borrow(inputs) as pool:
                pool.run(job, keep, folder.checkpoint(step), step)

        Retries(inputs.config.parallel.retries).run(score, lambda *_: None)
    losses = read_row_losses(folder, step)[0]
    return losses if len(losses) == count else None
