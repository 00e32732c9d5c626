"""Applies the sweep's policy to its state, whenever a trial has reported."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from orchestrator.runs.sweep import Trial
from orchestrator.tuning.checks import check_trial
from orchestrator.tuning.default_search import DefaultSearch
from orchestrator.tuning.policy import Decision, Entry, Halving
from orchestrator.tuning.racing import Score, sample_sizes
from orchestrator.tuning.scores import score_at
from orchestrator.tuning.sweep_state import SweepState
from orchestrator.tuning.trials import Trials


class Referee:
    def __init__(self, state: SweepState, trials: Trials) -> None:
        self._state, self._trials = state, trials
        self._scores: dict[int, list[Score]] = {}

    def review(self, *reported: Trial) -> None:
        """Sets the state's orders, adds the trials that the policy asks for, and marks the pruned."""
        state = self._state
        for trial in reported:
            self._scores.pop(trial.number, None)
        while (decision := self._decide()).new:
            for params in decision.new:
                check_trial(state.add(params), state, self._trials)
        state.orders = decision.orders
        for trial in state.trials:
            if trial.number in decision.orders:
                trial.status = "running" if trial.status == "running" else "waiting"
            elif trial.status in ("waiting", "paused") and trial.number in decision.pruned:
                trial.status = "pruned"
                if state.config.lora is None:  # An adapter's are small, and it may yet come back.
                    state.folder_of(trial).drop_checkpoints()

    def _decide(self) -> Decision:
        return self._policy.decide(list(map(self._entry, self._state.trials)), self._state.undrawn)

    @cached_property
    def _policy(self) -> Halving | DefaultSearch:
        space, rungs = self._state.space, len(self._state.rungs)
        settings, sizes = space.settings, sample_sizes(self._trials.validation_rows)
        if space.search == "default":
            return DefaultSearch(rungs, sizes, space.dimensions, settings.prune, settings.trials)
        waits = settings.scheduler == "halving"
        # These two compare a trial with others that they have not met, so all score the same rows.
        sizes = sizes if waits and space.search != "optuna" else sizes[-1:]
        return Halving(rungs, sizes, settings.reduction if settings.prune else 1, waits)

    def _entry(self, trial: Trial) -> Entry:
        steps = trial.rung_steps + [0] * (len(trial.rung_losses) - len(trial.rung_steps))
        if trial.number not in self._scores:
            folder = self._state.folder_of(trial)
            self._scores[trial.number] = [
                replace(score_at(folder, step), loss=loss)
                if step
                else Score(loss, np.empty(0), True)
                for step, loss in zip(steps, trial.rung_losses, strict=True)
            ]
        stored = self._scores[trial.number]
        scores = [
            replace(score, passed=rung + 1 < len(stored) or 0 < steps[rung] < trial.steps)
            for rung, score in enumerate(stored)
        ]
        return Entry(trial.number, trial.params, scores, trial.trained_to_end, trial.broken)
