"""Runs the sweep's trials with Ray Tune."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import tune
from ray.tune.execution.class_cache import ENV_VARS_TO_PROPAGATE
from ray.tune.experiment import Trial as TuneTrial

from orchestrator import events
from orchestrator.errors import RunFailed
from orchestrator.pool.environment import with_variables
from orchestrator.training.termination import pausing_on_sigterm
from orchestrator.tuning.events import SearchEnded, SweepChanged
from orchestrator.tuning.groups import NoWorkers, WorkerGroups
from orchestrator.tuning.lending import Lender
from orchestrator.tuning.link import serving
from orchestrator.tuning.passes import Passes
from orchestrator.tuning.referee import Referee
from orchestrator.tuning.scheduler import SweepScheduler
from orchestrator.tuning.search import SweepSearcher
from orchestrator.tuning.sweep_state import SweepState
from orchestrator.tuning.trainable import METRIC, TrialRun
from orchestrator.tuning.trials import Trials

PROCESS_RESTARTS = 3
# The least of a node's own resource that can be asked for: it pins a trial and starves nobody.
PIN = 0.0001
TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "5",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # Of the trials that were under way when Tune stopped.
}
# Tune would copy these keys into each trial's runtime environment, which Ray logs and shows.
ENV_VARS_TO_PROPAGATE -= {name for name in ENV_VARS_TO_PROPAGATE if name.startswith("AWS_")}


def run_trials(state: SweepState, trials: Trials, referee: Referee, passes: Passes) -> None:
    """Returns when every trial has ended, or `sweep.minutes` have passed."""
    settings, groups = state.space.settings, passes.groups
    searcher = SweepSearcher(state, referee, lambda: passes.room)
    if not events.verbose.get():
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    try:
        with (
            serving(Lender(state, trials, passes, searcher.by_id)) as driver,
            with_variables(TUNE_SETTINGS),
            _ending_in_order(groups),
        ):
            trainable = tune.with_parameters(
                TrialRun,
                driver=driver,
                sweep_folder=state.folder.path,
                retries=state.config.parallel.retries,
            )
            # Not `Tuner`: it pickles the searcher and the callbacks to a file, and they reach `env`.
            tune.run(
                trainable,
                resources_per_trial=_on_this_node(),
                metric=METRIC,
                mode="min",
                search_alg=searcher,
                scheduler=SweepScheduler(state, searcher, referee),
                num_samples=-1,
                reuse_actors=True,
                time_budget_s=settings.minutes and 60 * settings.minutes - state.seconds,
                max_failures=PROCESS_RESTARTS,
                raise_on_failed_trial=False,
                callbacks=[StateCallback(state, searcher, groups)],
                storage_path=str(state.folder.staging / "tune"),
                verbose=0,
            )
        groups.recall()
        groups.recalled = False
        for trial in state.trials:
            if not trial.finished:
                trial.status = "out_of_time"
        events.emit(SweepChanged(state))
    finally:
        events.emit(SearchEnded(state))


@contextmanager
def _ending_in_order(groups: WorkerGroups) -> Iterator[None]:
    """Tune ends its actors after an error, but not after a `KeyboardInterrupt`. So that comes later."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop() -> None:
        groups.failure = NoWorkers("The sweep was interrupted.")

    before = signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        with pausing_on_sigterm(stop):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


def _on_this_node() -> tune.PlacementGroupFactory:
    """A trial writes its run folder, which may be on the driver's own disk. It takes no CPU."""
    return tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": PIN}])


class StateCallback(tune.Callback):
    def __init__(self, state: SweepState, searcher: SweepSearcher, groups: WorkerGroups) -> None:
        self._state, self._searcher, self._groups = state, searcher, groups

    def on_step_begin(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        self._searcher.tune_trials = trials

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        groups, ours = self._groups, self._searcher.by_id
        # Only the time budget, or a process that keeps dying, ends a trial that has not ended itself.
        cut_short = [t for t in trials if t.is_finished() and not ours[t.trial_id].finished]
        if cut_short or groups.failure:
            groups.recall()  # Tune would not wait for running trials to save.
        if groups.failure:
            raise groups.failure
        for trial in cut_short:
            if trial.status == TuneTrial.ERROR:
                number = ours[trial.trial_id].number
                raise RunFailed(
                    f"The process of trial {number} keeps failing. --verbose shows why."
                )
        events.emit(SweepChanged(self._state))
