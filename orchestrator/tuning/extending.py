"""Gives a sweep that has begun the trials that a larger space, or a larger `sweep.trials`, adds."""

from itertools import islice

from orchestrator.config.environment import swept_secrets
from orchestrator.config.keys import lookup
from orchestrator.errors import WouldChange
from orchestrator.tuning.checks import refuse_secrets
from orchestrator.tuning.space import Params, Space, shown
from orchestrator.tuning.sweep_state import SweepState

MOST_DRAWS = 10_000


def extend(state: SweepState, before: Space) -> None:
    """Refuses a space that leaves out a trial, since the sweep might deliver what is no longer wanted."""
    space = state.space
    if swept_secrets(space.dimensions) or swept_secrets(before.dimensions):
        # The first release swept any variable. Such a sweep may go on, but gets no new trial.
        if asks_for_more(space, before):
            refuse_secrets(space)
            refuse_secrets(before)
        return
    for trial in state.trials:
        if added := [key for key in space.dimensions if key not in trial.params]:
            values = before.config_of(trial.params).model_dump(mode="json")
            trial.params = trial.params | {key: lookup(values, key) for key in added}
        for key in space.outside(trial.params):
            raise WouldChange(
                f"{state.folder.path} holds a sweep that this config would change: sweep.space no "
                f"longer has {key}={shown(trial.params[key])}, which trial {trial.number} has. A "
                "sweep can only be extended. Add that value, or start a new one with name=ANOTHER."
            )
    for params in _beyond(space, before):
        if all(params != trial.params for trial in state.trials):
            state.add(params)
    tried = [trial.params for trial in state.trials]
    untried = (params for params in space.points() if params not in tried)
    for params in islice(untried, max(0, space.size - len(tried))):
        state.add(params)


def asks_for_more(space: Space, before: Space) -> bool:
    now, then = (own.config.recorded()["sweep"] for own in (space, before))
    return any(now[key] != then[key] for key in ("space", "trials", "prune"))


def _beyond(space: Space, before: Space) -> list[Params]:
    """Where points are drawn, the new part of the space gets its share of them, and at least one."""
    if space.exhaustive or space.dimensions == before.dimensions:
        return []
    found: list[Params] = []
    for count, params in enumerate(islice(space.draws(), MOST_DRAWS)):
        if count >= space.size and found:
            break
        if before.outside(params):
            found.append(params)
    return found
