"""Successive halving that pauses: one bracket of HyperBand, as a Ray Tune scheduler.

Tune's own HyperBand opens with the bracket that prunes nothing, and halves as soon as the trials that
it has been shown are at a rung, so it cannot wait for those that have yet to begin.
"""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from orchestrator.tuning.rungs import survivors
from orchestrator.tuning.search import SweepSearcher
from orchestrator.tuning.trainable import METRIC


class Halving(FIFOScheduler):
    supports_buffered_results = False

    def __init__(self, searcher: SweepSearcher, reduction: int) -> None:
        super().__init__()
        self._searcher, self._reduction = searcher, reduction
        self._entrants: int | None = None
        self._promoted: list[Trial] = []

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        return str(TrialScheduler.PAUSE)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials = tune_controller.get_trials()
        if pending := next((trial for trial in trials if trial.status == Trial.PENDING), None):
            return pending
        running = any(trial.status == Trial.RUNNING for trial in trials)
        if not running and not self._promoted and self._searcher.exhausted:
            self._halve(tune_controller, trials)
        return self._promoted.pop(0) if self._promoted and self._searcher.has_room else None

    def _halve(self, tune_controller: Any, trials: list[Trial]) -> None:
        ours = self._searcher.by_id
        paused = {ours[t.trial_id].number: t for t in trials if t.status == Trial.PAUSED}
        losses = {number: trial.last_result[METRIC] for number, trial in paused.items()}
        kept = survivors(losses, self._entrants or len(trials), self._reduction)
        self._entrants, self._promoted = len(kept), [paused.pop(number) for number in kept]
        for trial in paused.values():
            tune_controller.stop_trial(trial)
        for trial in self._promoted:
            if not ours[trial.trial_id].finished:
                ours[trial.trial_id].status = "waiting"
