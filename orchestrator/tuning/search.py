"""Gives Ray Tune its next trial, when the slots have room for one."""

import uuid
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from orchestrator.runs.sweep import Trial
from orchestrator.tuning.space import Params, Space, rounded
from orchestrator.tuning.sweep_state import Ledger

METRIC = "val_loss"
FEWEST_RANDOM_TRIALS = 3


class Sampler:
    """Optuna's TPE. It learns from the first rung, which every trial reaches, and reaches early."""

    def __init__(self, space: Space, ledger: Ledger, seed: int) -> None:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._ledger = space, ledger
        self._told: set[int] = set()
        # A second driver must not draw the first one's random points again.
        sampler = optuna.samplers.TPESampler(
            seed=(seed + len(ledger.trials)) % 2**32,
            n_startup_trials=max(FEWEST_RANDOM_TRIALS, space.size // 3),
        )
        domains = {
            f"x{i}": _domain(dimension) for i, dimension in enumerate(space.dimensions.values())
        }
        self._optuna = OptunaSearch(domains, METRIC, "min", sampler=sampler)

    def guess(self) -> Params:
        for trial in self._ledger.trials:
            if trial.number not in self._told and (trial.rung_losses or trial.status == "diverged"):
                self._told.add(trial.number)
                loss = trial.rung_losses[0] if trial.rung_losses else float("inf")
                self._optuna.add_evaluated_point(self._encoded(trial), loss)
        tried = [trial.params for trial in self._ledger.trials]
        for _ in range(100):
            if (params := self._decoded()) not in tried:
                break
        return params

    def _decoded(self) -> Params:
        point = self._optuna.suggest(name := uuid.uuid4().hex)
        self._optuna.on_trial_complete(name, error=True)  # It is told of the rounded point instead.
        params = {}
        for index, (key, dimension) in enumerate(self._space.dimensions.items()):
            value = point[f"x{index}"]
            if isinstance(dimension, list):
                params[key] = dimension[value]
            else:
                bounds = next(iter(dimension.values()))
                params[key] = value if "randint" in dimension else rounded(key, value, bounds)
        return params

    def _encoded(self, trial: Trial) -> dict[str, Any]:
        return {
            f"x{i}": values.index(trial.params[key])
            if isinstance(values, list)
            else trial.params[key]
            for i, (key, values) in enumerate(self._space.dimensions.items())
        }


def _domain(dimension: Any) -> Any:
    if isinstance(dimension, list):
        return tune.choice(list(range(len(dimension))))
    ((kind, (low, high)),) = dimension.items()
    return tune.randint(low, high + 1) if kind == "randint" else getattr(tune, kind)(low, high)


class LedgerSearch(Searcher):
    """Offers the ledger's trials in order, finished ones too, so a scheduler learns of them again."""

    def __init__(
        self,
        ledger: Ledger,
        size: Callable[[], int],
        guess: Callable[[], Params] | None,
        has_room: Callable[[], bool],
    ) -> None:
        super().__init__(METRIC, "min")
        self._ledger, self._size, self._guess, self._has_room = ledger, size, guess, has_room
        self._offered = 0
        self._live: set[str] = set()

    @property
    def exhausted(self) -> bool:
        return self._offered >= self._size()

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self.exhausted:
            # Once a search has finished, Tune no longer keeps an actor for the next trial.
            return None if self._live else Searcher.FINISHED
        if not self._has_room():
            return None
        if self._offered == len(self._ledger.trials):
            assert self._guess is not None
            self._ledger.add(self._guess())
        self._offered += 1
        self._live.add(trial_id)
        return {"number": self._offered}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._live.discard(trial_id)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its parts for `Tuner.restore`; the ledger is our state.

    def save(self, checkpoint_path: str) -> None:
        pass
