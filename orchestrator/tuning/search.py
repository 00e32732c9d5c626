"""Gives Ray Tune its next trial, when there is room for one."""

import uuid
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import Searcher

from orchestrator.runs.sweep import Trial
from orchestrator.tuning.referee import Referee
from orchestrator.tuning.space import Params, Space, rounded
from orchestrator.tuning.sweep_state import SweepState
from orchestrator.tuning.trainable import METRIC

MOST_DRAWS = 100


class SweepSearcher(Searcher):
    """Offers each of the state's trials when the policy first has work for it.

    It also limits how many run at once. Tune's `max_concurrent_trials` is a fixed number, and counts
    paused trials, so a rung would wait for ever.
    """

    def __init__(self, state: SweepState, referee: Referee, room: Callable[[], int]) -> None:
        super().__init__(METRIC, "min")
        self._state, self._referee, self._room = state, referee, room
        self._sampler = Sampler(state.space, state.trials) if state.undrawn else None
        self.by_id: dict[str, Trial] = {}
        """The state's trials, by Tune's id."""
        self.tune_trials: list[TuneTrial] = []

    @property
    def has_room(self) -> bool:
        active = (TuneTrial.PENDING, TuneTrial.RUNNING)
        return sum(trial.status in active for trial in self.tune_trials) < self._room()

    def suggest(self, trial_id: str) -> Params | str | None:
        state = self._state
        if not state.runnable:
            # Once a search has finished, Tune no longer keeps an actor for the next trial.
            return Searcher.FINISHED if all(t.is_finished() for t in self.tune_trials) else None
        if not self.has_room:
            return None
        offered = {trial.number for trial in self.by_id.values()}
        if self._sampler and state.undrawn and state.orders.keys() <= offered:
            state.add(self._sampler.draw())
            self._referee.review()
        if (number := min(state.orders.keys() - offered, default=None)) is None:
            return None
        self.by_id[trial_id] = trial = state.trials[number - 1]
        return trial.params

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The sampler reads results from the state."""


class Sampler:
    """Optuna's TPE. It learns from the first rung, which every trial reaches, and reaches early."""

    def __init__(self, space: Space, trials: list[Trial]) -> None:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._dimensions, self._trials = space.dimensions, trials
        self._told: set[int] = set()
        # A second driver must not draw the first one's random points again.
        sampler = optuna.samplers.TPESampler(
            seed=(space.config.seed + len(trials)) % 2**32,
            n_startup_trials=space.blind_draws,
        )
        domains = {key: _domain(dimension) for key, dimension in space.dimensions.items()}
        self._optuna = OptunaSearch(domains, METRIC, "min", sampler=sampler)

    def draw(self) -> Params:
        for trial in self._trials:
            if trial.number not in self._told and (trial.rung_losses or trial.status == "diverged"):
                self._told.add(trial.number)
                loss = trial.rung_losses[0] if trial.rung_losses else float("inf")
                self._optuna.add_evaluated_point(self._point_of(trial.params), loss)
        tried = [trial.params for trial in self._trials]
        for _ in range(MOST_DRAWS):
            if (params := self._suggest()) not in tried:
                break
        return params

    def _suggest(self) -> Params:
        point = self._optuna.suggest(name := uuid.uuid4().hex)
        self._optuna.on_trial_complete(name, error=True)  # It is told of the rounded point instead.
        params = {}
        for key, dimension in self._dimensions.items():
            if isinstance(dimension, list):
                params[key] = dimension[point[key]]
            else:
                ((kind, bounds),) = dimension.items()
                params[key] = point[key] if kind == "randint" else rounded(key, point[key], bounds)
        return params

    def _point_of(self, params: Params) -> dict[str, Any]:
        return {
            key: dimension.index(params[key]) if isinstance(dimension, list) else params[key]
            for key, dimension in self._dimensions.items()
        }


def _domain(dimension: Any) -> Any:
    """A list's values go by their place in it, since Optuna takes only plain ones."""
    if isinstance(dimension, list):
        return tune.choice(list(range(len(dimension))))
    ((kind, (low, high)),) = dimension.items()
    return tune.randint(low, high + 1) if kind == "randint" else getattr(tune, kind)(low, high)
