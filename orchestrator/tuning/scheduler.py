"""The sweep's policy as a Ray Tune scheduler.

Tune's own cannot wait at a rung for trials that have yet to begin, ask a trial for more validation
rows, or take back one that they have stopped. Here a pruned trial stays paused until the search ends.
"""

from contextlib import suppress
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from orchestrator.tuning.referee import Referee
from orchestrator.tuning.search import SweepSearcher
from orchestrator.tuning.sweep_state import SweepState
from orchestrator.tuning.trainable import METRIC


class SweepScheduler(FIFOScheduler):
    supports_buffered_results = False

    def __init__(self, state: SweepState, searcher: SweepSearcher, referee: Referee) -> None:
        super().__init__()
        self._state, self._searcher, self._referee = state, searcher, referee

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        ours = self._searcher.by_id[trial.trial_id]
        ours.status, ours.error = result["status"], result["error"]
        if not ours.broken:
            ours.note_rung(result["rung"], result["step"], result[METRIC])
        self._referee.review(ours)
        with suppress(OSError):  # The disk may be what the trial failed of.
            self._state.write()
        going_on = ours.number in self._state.orders
        return str(TrialScheduler.CONTINUE if going_on else TrialScheduler.PAUSE)

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        """Tune also calls this for a trial that the time limit has cut short."""
        if result["status"] != "paused":
            self.on_trial_result(tune_controller, trial, result)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials, ours = tune_controller.get_trials(), self._searcher.by_id
        if pending := next((trial for trial in trials if trial.status == Trial.PENDING), None):
            return pending
        paused = [trial for trial in trials if trial.status == Trial.PAUSED]
        if not self._state.runnable and not any(trial.status == Trial.RUNNING for trial in trials):
            for trial in paused:
                tune_controller.stop_trial(trial)
        ordered = (trial for trial in paused if ours[trial.trial_id].number in self._state.orders)
        best = min(ordered, key=lambda trial: trial.last_result[METRIC], default=None)
        return best if self._searcher.has_room else None
