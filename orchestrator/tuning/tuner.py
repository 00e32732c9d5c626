"""Runs Ray Tune over the ledger's trials, and answers its clients from the slots."""

import logging
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler

from orchestrator import events
from orchestrator.errors import RunFailed, first_line
from orchestrator.runs.sweep import Trial
from orchestrator.tuning.client import Client, Desk, Request
from orchestrator.tuning.halving import Halving
from orchestrator.tuning.search import METRIC, LedgerSearch, Sampler
from orchestrator.tuning.slots import Slots
from orchestrator.tuning.space import Space
from orchestrator.tuning.sweep_state import Ledger
from orchestrator.tuning.trials import Trials

CLIENT_RESTARTS = 3
WORST_LOSS = 1e30  # Infinity would make ASHA's percentiles NaN, and then it prunes nothing.
ENDED_AT_A_RUNG = ("pruned", "completed", "early_stopped")
# The least of a node's own resource that can be asked for: it pins a client and starves nobody.
PIN = 0.0001
TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "5",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class Tuner(tune.Callback):
    def __init__(
        self,
        space: Space,
        ledger: Ledger,
        trials: Trials,
        slots: Slots,
        seed: int,
        show: Callable[[], None],
    ) -> None:
        self._space, self._ledger, self._trials, self._slots = space, ledger, trials, slots
        self._show = show
        self._tune_trials: list[TuneTrial] = []
        self._fatal: Exception | None = None
        self._out_of_time = False
        guess = Sampler(space, ledger, seed).guess if space.search == "optuna" else None
        self._search = LedgerSearch(ledger, self._size, guess, self._has_room)

    def run(self, *, verbose: bool) -> None:
        if not verbose:
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        name = f"raysft-desk-{uuid.uuid4().hex}"
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        desk = ray.remote(num_cpus=0, label_selector=here)(Desk).options(name=name).remote()
        threading.Thread(target=events.bound(self._serve), args=[desk], daemon=True).start()
        pinned = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": PIN}])
        try:
            with mock.patch.dict(os.environ, TUNE_SETTINGS):
                tune.Tuner(
                    tune.with_resources(Client, pinned),
                    param_space={"desk": name},
                    tune_config=tune.TuneConfig(
                        search_alg=self._search,
                        scheduler=self._scheduler(),
                        num_samples=-1,
                        reuse_actors=True,
                        trial_dirname_creator=lambda trial: trial.trial_id,
                    ),
                    run_config=tune.RunConfig(
                        storage_path=str(self._ledger.folder.staging / "tune"),
                        verbose=0,
                        callbacks=[self],
                        failure_config=tune.FailureConfig(max_failures=CLIENT_RESTARTS),
                        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    ),
                ).fit()
        finally:
            ray.kill(desk)
        if self._fatal:
            raise self._fatal
        self._slots.resume()

    def _scheduler(self) -> Any:
        settings, rungs = self._space.settings, len(self._ledger.rungs)
        if not rungs:
            return None
        if settings.scheduler == "asha":
            factor = settings.reduction
            return ASHAScheduler("budget", METRIC, "min", factor**rungs, reduction_factor=factor)
        return Halving(
            settings.reduction, lambda: self._search.exhausted, self._has_room, self._promote
        )

    def _size(self) -> int:
        return len(self._ledger.trials) if self._out_of_time or self._fatal else self._space.size

    def _has_room(self) -> bool:
        """One more than can train, so that a slot's next order is ready when it is."""
        active = (TuneTrial.PENDING, TuneTrial.RUNNING)
        return sum(t.status in active for t in self._tune_trials) <= max(1, len(self._slots))

    def _promote(self, number: int) -> None:
        if not (trial := self._ledger.trials[number - 1]).finished:
            trial.status = "waiting"

    def _serve(self, desk: Any) -> None:
        with suppress(RayError):
            while True:
                request = ray.get(desk.next_request.remote())
                threading.Thread(
                    target=events.bound(self._answer), args=[desk, request], daemon=True
                ).start()

    def _answer(self, desk: Any, request: Request) -> None:
        number, rung = request
        trial = self._ledger.trials[number - 1]
        try:
            self._trials.advance(trial, rung, self._slots)
        except Exception as error:
            self._fatal = self._fatal or error
            self._slots.pause()
        reached = rung < len(trial.rung_losses)
        if self._out_of_time and not reached and not trial.finished:
            trial.status = "out_of_time"
        # One that diverged beyond this rung took a place in the next, and must again in a replay.
        ended_here = trial.status in ENDED_AT_A_RUNG and rung == len(trial.rung_losses) - 1
        result = {
            METRIC: trial.rung_losses[rung] if reached else WORST_LOSS,
            "budget": self._space.settings.reduction**rung,
            "done": ended_here or not reached,
        }
        desk.answer.remote(request, result)

    def on_step_begin(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        self._tune_trials = trials
        minutes = self._space.settings.minutes
        if minutes and self._ledger.seconds > 60 * minutes and not self._out_of_time:
            self._out_of_time = True
            self._slots.pause()
        self._show()

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        ours: Trial = self._ledger.trials[trial.config["number"] - 1]
        if not ours.finished and not self._fatal:
            ours.status = "pruned"
            self._ledger.write()
            self._ledger.folder_of(ours).drop_checkpoints()

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        cause = first_line(trial.get_error() or RuntimeError("no cause was given"))
        self._fatal = self._fatal or RunFailed(f"Ray Tune lost a trial's client: {cause}")
        self._slots.pause()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its parts for `Tuner.restore`; the ledger is our state.
