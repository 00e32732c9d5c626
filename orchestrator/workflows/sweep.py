"""`raysft sweep`: checks every trial without a worker, runs them, and delivers the best."""

from contextlib import ExitStack, closing, suppress

from orchestrator import events
from orchestrator.config.environment import swept_secrets
from orchestrator.config.idle_keys import idle_key_warnings
from orchestrator.config.schema import Config
from orchestrator.config.sweep_section import SweepSection
from orchestrator.data.tokens.writer import label_sha256
from orchestrator.errors import InputError, RunFailed
from orchestrator.planning.layout import Layout
from orchestrator.planning.parallel_keys import layout_keys
from orchestrator.pool.cluster import connected
from orchestrator.pool.pool import Pool
from orchestrator.runs.endings import explain_error
from orchestrator.runs.identity import (
    as_it_began,
    changed_keys,
    refuse_changes,
    warn_of_changed_test,
)
from orchestrator.runs.mirror import Mirror
from orchestrator.runs.output import lasting_output, opened, run_location
from orchestrator.runs.record import Record
from orchestrator.runs.sweep import SweepRecord, Trial
from orchestrator.tracking import check_tracking, tracked
from orchestrator.training.attempt import new_attempt
from orchestrator.training.inputs import Inputs
from orchestrator.training.placement import with_chosen_layout
from orchestrator.tuning.events import SearchEnded, SweepChanged, SweepFinished, SweepStarted
from orchestrator.tuning.slots import Demand, Slots
from orchestrator.tuning.space import Space, described
from orchestrator.tuning.sweep_state import Ledger, SweepFolder
from orchestrator.tuning.trials import Trials
from orchestrator.tuning.tuner import Tuner
from orchestrator.tuning.winner import BEST_CONFIG, crown
from orchestrator.workflows.report import write_report
from orchestrator.workflows.train import emit_result

# The other two may change while a sweep is under way.
FIXED_KEYS = tuple(
    f"sweep.{key}" for key in SweepSection.model_fields.keys() - {"minutes", "concurrent"}
)


class NothingLearnt(RunFailed):
    """The same command would end the same way."""


def run_sweep(config: Config, space: Space) -> SweepRecord:
    with events.gathering_warnings() as warnings:
        check_tracking(config)
        for warning in idle_key_warnings(config):
            events.warn(warning)
        config = config.model_copy(update={"output": lasting_output(config)})
        with opened(run_location(config), config.parallel.wait_minutes) as (path, mirror):
            return _sweep(config, space, SweepFolder(path), mirror, warnings)


def _sweep(
    config: Config, space: Space, folder: SweepFolder, mirror: Mirror | None, warnings: list[str]
) -> SweepRecord:
    folder.read_sweep()  # A run's folder is refused before its lock is touched.
    if not folder.has_stepped():
        _refuse_secrets(space)
    with folder.locked(), ExitStack() as cluster:
        if stored := _begun_sweep(folder, config):
            config = as_it_began(config, stored.config)
            space = Space(config)
        ledger = Ledger(config, folder, stored)
        if stored and stored.status == "finished" and not _has_more_time(stored, space):
            ledger.hints, ledger.trials = stored.hints, [t.model_copy() for t in stored.trials]
            if record := _finished_winner(space, ledger):
                _show_winner(space, ledger, record, mirror)
                return stored
            ledger = Ledger(config, folder, stored)
        trials = Trials(space, ledger)
        if stored is None:
            folder.forget_trials()
            for params in space.points():
                ledger.add(params)
        else:
            _check_lone_winner(stored, folder, trials)
        # Optuna's trials are not known yet, so each value of each key is checked in their place.
        corners = space.corners if space.search == "optuna" else []
        stand_ins = [Trial.new(0, params) for params in corners]
        trials.recall()
        checked = [trials.check(trial) for trial in (*stand_ins, *ledger.trials)]
        if stored is None:
            _refuse_unlike_losses(space, checked)
        if config.parallel.max_workers:
            events.warn(
                "Each trial takes the fewest of parallel.workers; more nodes run more trials."
            )
        events.emit(SweepStarted(space, ledger))
        if space.settings.prune and space.size > 1 and not ledger.rungs:
            events.warn(
                "No trial can be pruned: none validates after its warm-up and before its end. "
                "Lower train.eval_every."
            )
        try:
            ledger.write()
            with tracked(config, folder.path):
                private = cluster.enter_context(connected(verbose=events.verbose.get()))
                record = _search(config, space, ledger, trials, checked, mirror, private=private)
            ledger.status = "finished"
        except KeyboardInterrupt:
            ledger.status = "interrupted"
            events.say("Interrupted. The same command goes on from here.")
            raise
        except Exception as error:
            ledger.status, ledger.error = "failed", str(error)
            if isinstance(error, InputError | NothingLearnt):
                raise
            cause, _ = explain_error(error)
            raise RunFailed(f"{cause}\nThe same command goes on from here.") from error
        finally:
            ledger.warnings = list(dict.fromkeys(ledger.warnings + warnings))
            with suppress(OSError):  # The disk may be the cause.
                ledger.write()
            write_report(folder.path)
    _show_winner(space, ledger, record, mirror)
    return ledger.record()


def _search(
    config: Config,
    space: Space,
    ledger: Ledger,
    trials: Trials,
    checked: list[Inputs],
    mirror: Mirror | None,
    *,
    private: bool,
) -> Record:
    def demand() -> Demand:
        unborn = space.size - len(ledger.trials)
        statuses = [trial.status for trial in ledger.trials if not trial.finished]
        return Demand(unborn + len(statuses) - statuses.count("paused"), unborn + len(statuses))

    largest = max(checked, key=lambda inputs: inputs.lora.rank if inputs.lora else 0)
    with Pool(largest.config, largest.model, mirror=mirror) as pool:
        if largest.config.parallel.engine == "auto":
            largest = with_chosen_layout(largest, pool)
            chosen = layout_keys(largest.config)
            trials.chosen_layout = {f"parallel.{key}": value for key, value in chosen.items()}
        cpu_nodes = pool.cpu_nodes(largest.layout)
        for layout in {inputs.layout for inputs in checked}:
            pool.check(layout)
        if (gpus := pool.survey()) and (evaluator := new_attempt(largest, ledger.folder).evaluator):
            if gpus.memory_gib is None:  # Then only a worker can tell.
                pool.start(Layout(1))
                gpus = pool.hardware
            evaluator.check_memory(gpus)
    if private:
        for inputs in checked:
            inputs.model.download_weights()
    most = min(space.size, space.settings.concurrent or cpu_nodes or space.size)

    def new_pool(inputs: Inputs) -> Pool:
        return pool.sibling(inputs.config, inputs.model, most if cpu_nodes else 1)

    def show() -> None:
        trials.refresh()
        events.emit(SweepChanged(space, ledger))

    with closing(Slots(most, demand, new_pool)) as slots:
        if demand().later:
            try:
                Tuner(space, ledger, trials, slots, config.seed, show).run(
                    verbose=events.verbose.get()
                )
                show()
            finally:
                events.emit(SearchEnded(space, ledger))
        if (best := ledger.best) is None:
            raise RunFailed(_explain_no_winner(ledger))
        _warn_of_ending(ledger)
        _refuse_untrained(best)
        ledger.hints = space.hints(best.params)
        ledger.write()
        return crown(best, trials.inputs(best), ledger, slots)


def _begun_sweep(folder: SweepFolder, config: Config) -> SweepRecord | None:
    """Of a sweep that has taken a step. Before that, there is nothing to protect."""
    stored = folder.read_sweep()
    if stored is None or not (stored.steps_run or folder.has_stepped()):
        return None
    refuse_changes(changed_keys(stored.config, config, also=FIXED_KEYS), folder.path)
    return stored


def _finished_winner(space: Space, ledger: Ledger) -> Record | None:
    """Its record, if the data and the model are still those that it won on. None if it is gone."""
    folder, best = ledger.folder, ledger.best
    if best is None or (record := folder.read_record()) is None:
        return None
    _refuse_untrained(best)
    trials = Trials(space, ledger)
    wanted = trials.check_winner(best, record)
    for trial in ledger.trials:  # The space may name other files than the winner's.
        if ledger.folder_of(trial).record_file.exists():
            trials.check(trial)
    events.say(f"{folder.path} has already finished. To sweep again, choose another name.")
    warn_of_changed_test(record, wanted)
    return record


def _check_lone_winner(stored: SweepRecord, folder: SweepFolder, trials: Trials) -> None:
    """With its trial's folder gone, only its record can refuse data on which it would be replaced."""
    best, record = stored.best, folder.read_record()
    if best and record and best.owns(record) and not (folder.path / best.folder).exists():
        trials.check_winner(best, record)


def _refuse_secrets(space: Space) -> None:
    for key in swept_secrets(space.dimensions):
        raise InputError(
            f"sweep.space: {key} may hold secrets, and swept values are recorded. Only harmless "
            "variables, such as NCCL_*, can be swept."
        )


def _refuse_unlike_losses(space: Space, checked: list[Inputs]) -> None:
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


def _has_more_time(stored: SweepRecord, space: Space) -> bool:
    cut_short = len(stored.trials) < space.size or any(
        trial.status == "out_of_time" for trial in stored.trials
    )
    minutes = space.settings.minutes
    return cut_short and (minutes is None or 60 * minutes > stored.seconds)


def _explain_no_winner(ledger: Ledger) -> str:
    if failed := next((trial for trial in ledger.trials if trial.error), None):
        return f"No trial succeeded. Trial {failed.number}: {failed.error}"
    return "No trial reached a validation in time. Raise sweep.minutes."


def _warn_of_ending(ledger: Ledger) -> None:
    statuses = [trial.status for trial in ledger.trials]
    if late := statuses.count("out_of_time"):
        events.warn(f"sweep.minutes cut {late} trials short. With more, the same command goes on.")
    if failed := statuses.count("failed"):
        events.warn(f"{failed} of {len(statuses)} trials failed; sweep.json gives each cause.")


def _refuse_untrained(best: Trial) -> None:
    if best.best_step == 0:
        raise NothingLearnt(
            "No trial lowered the validation loss, so there is no winner. Under another name, try "
            "other values of train.lr, or more train.steps."
        )


def _show_winner(space: Space, ledger: Ledger, record: Record, mirror: Mirror | None) -> None:
    best = ledger.best
    assert best is not None
    events.emit(SweepFinished(space, ledger))
    emit_result(record, ledger.folder, mirror)
    again = ledger.folder.path / BEST_CONFIG
    events.say(f"That is trial {best.number}, {described(best.params)}. Its config: {again}")
