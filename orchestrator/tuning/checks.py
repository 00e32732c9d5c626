"""All that can be refused before a trial has workers."""

from orchestrator import events
from orchestrator.config.environment import swept_secrets
from orchestrator.data.tokens.writer import label_sha256
from orchestrator.errors import InputError
from orchestrator.planning.parallel_keys import layout_keys
from orchestrator.planning.sharing import obstacle_to_sharing
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.identity import begun_run, refuse_changes
from orchestrator.runs.sweep import Trial
from orchestrator.training.attempt import new_attempt
from orchestrator.training.inputs import Inputs
from orchestrator.training.placement import known_hardware, with_chosen_layout
from orchestrator.training.takeover import changed_inputs
from orchestrator.tuning.default_search import RUNG_SHARES
from orchestrator.tuning.rungs import halving_shares, rung_steps
from orchestrator.tuning.space import Space, described
from orchestrator.tuning.sweep_state import SweepState
from orchestrator.tuning.trials import Trials
from trainers.job import TrainJob


def refuse_secrets(space: Space) -> None:
    for key in swept_secrets(space.dimensions):
        raise InputError(
            f"sweep.space: {key} may hold secrets, and swept values are recorded. Only harmless "
            "variables, such as NCCL_*, can be swept."
        )


def check_trials(state: SweepState, trials: Trials) -> list[Inputs]:
    """Where the trials are not known yet, each value of each key is checked in their place."""
    for trial in state.trials:
        # Those that have begun go first, so that the others get the tokens that they have.
        if trial.steps or state.folder_of(trial).last_saved_step():
            trials.inputs(trial.number, trial.params)
    corners = state.space.corners if state.space.search in ("optuna", "default") else []
    stand_ins = [Trial.new(0, params) for params in corners]
    return [check_trial(trial, state, trials) for trial in (*stand_ins, *state.trials)]


def check_trial(trial: Trial, state: SweepState, trials: Trials) -> Inputs:
    """The first trial that is checked sets the rungs."""
    try:
        inputs = trials.inputs(trial.number, trial.params)
        if inputs.config.train.eval_every == "never":
            raise InputError(
                "train.eval_every: a sweep compares trials by validation. Remove the key."
            )
        attempt = new_attempt(inputs, state.folder_of(trial))
        trials.refuse_another_objective(attempt.job.objective)
    except InputError as error:
        if not trials.validation_rows:
            raise
        raise InputError(f"sweep.space, at {described(trial.params)}: {error}") from None
    if previous := begun_run(attempt.folder, inputs.config):
        refuse_changes(changed_inputs(attempt, previous), state.folder.path)
        trials.note_earlier_work(trial, attempt, previous)
    trial.planned_steps = attempt.job.steps
    job, trials.validation_rows = attempt.job, inputs.data.validation.counts.kept
    if state.rung_schedule is None:
        state.rung_schedule = [job.steps, job.eval_every]
        if not any(
            other.steps for other in state.trials
        ):  # Or its scores were taken at the stored ones.
            state.rungs = _rungs(job, state.space)
    return inputs


def _rungs(job: TrainJob, space: Space) -> list[int]:
    if not (settings := space.settings).prune:
        return []
    earliest = max(job.optimizer.warmup_steps + 1, settings.first_rung or 0)
    shares = halving_shares(space.size, settings.reduction) if settings.space else RUNG_SHARES
    return rung_steps(shares, job.steps, job.eval_every, earliest)


def refuse_unlike_losses(space: Space, checked: list[Inputs]) -> None:
    """The winner would be the trial that was asked the easiest tokens."""
    files = {inputs.data.validation.tokens for inputs in checked}
    if len(files) > 1 and len(set(map(label_sha256, files))) > 1:
        keys = [key for key in space.dimensions if key.split(".")[0] in ("seed", "data", "model")]
        held_out = checked[0].data.validation.held_out
        remedy = "Give data.validation, so that all have the same rows; or s" if held_out else "S"
        raise InputError(
            f"sweep.space: {', '.join(keys)} changes the tokens that validation scores, so the "
            f"trials' losses cannot be compared. {remedy}weep once for each value, and compare "
            "the blind tests."
        )


def warn_of_idle_settings(state: SweepState, inputs: Inputs) -> None:
    together = state.space.settings.together
    if together != 1 and (obstacle := obstacle_to_sharing(inputs.config, inputs.shape)):
        (events.warn if together else events.say)(f"Trials share no passes, as {obstacle}.")
    if state.config.parallel.max_workers:
        events.warn("Each trial takes the fewest of parallel.workers; more nodes run more trials.")
    if state.space.settings.prune and state.space.size > 1 and not state.rungs:
        events.warn(
            "No trial can be pruned: the sweep has no rung between the warm-up and the end."
        )


def check_cluster(
    pool: WorkerPool, largest: Inputs, checked: list[Inputs], trials: Trials
) -> Inputs:
    """Gives the largest trial's inputs with `parallel: auto` settled. All trials take that layout."""
    if largest.config.parallel.engine == "auto":
        largest = with_chosen_layout(largest, pool)
        chosen = layout_keys(largest.config)
        trials.chosen_layout = {f"parallel.{key}": value for key, value in chosen.items()}
    for layout in {inputs.layout for inputs in checked}:
        pool.check(layout)
    if pool.survey() and (evaluator := largest.new_evaluator()):
        evaluator.check_memory(known_hardware(pool))
    return largest
