"""What the same command does with a sweep that has begun: it goes on, or shows the result again."""

from orchestrator import events
from orchestrator.errors import InputError, WouldChange
from orchestrator.runs.identity import (
    as_it_began,
    changed_keys,
    refuse_changes,
    warn_of_changed_test,
)
from orchestrator.runs.record import Record
from orchestrator.runs.resuming import mend_finished
from orchestrator.runs.sweep import SweepRecord, Trial
from orchestrator.runs.tokens import store_tokens
from orchestrator.training.attempt import new_attempt
from orchestrator.training.starting import open_start
from orchestrator.training.takeover import changed_inputs
from orchestrator.tuning.checks import check_trial
from orchestrator.tuning.extending import asks_for_more, extend
from orchestrator.tuning.space import Space
from orchestrator.tuning.sweep_state import SweepFolder, SweepState
from orchestrator.tuning.trials import Trials
from orchestrator.tuning.winner import refuse_untrained

FIXED_KEYS = ("sweep.alpha_per_rank", "sweep.first_rung", "sweep.reduction", "sweep.scheduler")


def open_state(space: Space, folder: SweepFolder) -> tuple[SweepState, SweepRecord | None]:
    """Also gives what was stored, if the sweep has taken a step. Before that, it starts afresh."""
    stored = folder.read_sweep()
    if stored and (stored.steps_run or folder.has_stepped()):
        before = Space(stored.config)
        # The config's own value of a swept key is no trial's.
        swept = space.dimensions.keys() & before.dimensions.keys()
        changes = changed_keys(stored.config, space.config, also=FIXED_KEYS)
        refuse_changes([change for change in changes if change.key not in swept], folder.path)
        state = SweepState(Space(as_it_began(space.config, stored.config)), folder, stored)
        if space.by_ranking != before.by_ranking:
            raise WouldChange(
                "sweep.space: with train.beta, trials are compared by another measure, so a sweep "
                "that has begun cannot add or drop it. Sweep again with name=ANOTHER."
            )
        extend(state, before)
        return state, stored
    if space.config.model.adapter:
        space = Space(open_start(space.config).config)
    folder.forget_trials()
    state = SweepState(space, folder, None)
    for params in space.points():
        state.add(params)
    return state, None


def finished_winner(state: SweepState, stored: SweepRecord) -> Record | None:
    """Its record, if the data and the model are still those that it won on. None if work is left."""
    if stored.status != "finished" or _has_more_to_do(stored, state):
        return None
    if stored.best is None or (record := state.folder.read_record()) is None:
        return None
    refuse_untrained(stored.best)
    wanted = _check_winner(stored.best, record, state, trials := Trials(state))
    for trial in state.trials:  # The space may name other files than the winner's.
        if state.folder_of(trial).record_file.exists():
            check_trial(trial, state, trials)
    events.say(
        f"{state.folder.path} has already finished. To go on, extend sweep.space. "
        "To sweep again, choose another name, or add --replace."
    )
    warn_of_changed_test(record, wanted)
    return record


def check_lone_winner(state: SweepState, stored: SweepRecord, trials: Trials) -> None:
    """With its trial's folder gone, only its record can refuse data on which it would be replaced."""
    best, record = stored.best, state.folder.read_record()
    if best and record and best.owns(record) and not state.folder_of(best).path.exists():
        _check_winner(best, record, state, trials)


def _check_winner(trial: Trial, record: Record, state: SweepState, trials: Trials) -> Record:
    """Against the sweep's own record, which outlasts the trials' folders. Gives today's."""
    home = state.folder
    inputs = trials.checker.check(state.space.config_of(trial.params), record, home)
    attempt = new_attempt(inputs, home)
    refuse_changes(changed_inputs(attempt, record), home.path)
    mend_finished(home, record, inputs.model.save_tokenizer)
    attempt.inputs.lineage.store(state.folder, record)
    store_tokens(inputs.data, home, record)
    return attempt.record


def _has_more_to_do(stored: SweepRecord, state: SweepState) -> bool:
    minutes = state.space.settings.minutes
    has_time = minutes is None or 60 * minutes > stored.seconds
    if (extended := asks_for_more(state.space, Space(stored.config))) and not has_time:
        raise InputError(
            f"sweep.minutes: the sweep has already taken {stored.seconds / 60:.1f} minutes. "
            "Raise the limit to extend it."
        )
    cut_short = state.undrawn or any(trial.status == "out_of_time" for trial in stored.trials)
    settings, before = state.space.settings, Space(stored.config).settings
    reranked = (settings.rank_by, settings.finalists) != (before.rank_by, before.finalists)
    return reranked or (has_time and bool(cut_short or extended))
