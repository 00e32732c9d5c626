"""`raysft sweep`: checks every trial without a worker, runs them, and delivers the best."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from orchestrator import events
from orchestrator.config.idle_keys import idle_key_warnings
from orchestrator.errors import InputError, RunFailed
from orchestrator.evaluation.judge import check_judge
from orchestrator.planning.hardware import Hardware
from orchestrator.pool.cluster import connected
from orchestrator.pool.pool import Pool
from orchestrator.runs.endings import explain_error
from orchestrator.runs.mirror import Mirror
from orchestrator.runs.output import lasting_output, opened, run_location
from orchestrator.runs.record import Record
from orchestrator.runs.replacing import delete_replaced
from orchestrator.runs.sweep import SweepRecord
from orchestrator.tracking import check_tracking, tracked
from orchestrator.training.inputs import Inputs
from orchestrator.tuning import checks
from orchestrator.tuning.events import SweepFinished, SweepStarted
from orchestrator.tuning.finalists import check_ranking, rank_finalists
from orchestrator.tuning.groups import SweepPool, WorkerGroups
from orchestrator.tuning.passes import Passes
from orchestrator.tuning.referee import Referee
from orchestrator.tuning.resuming import check_lone_winner, finished_winner, open_state
from orchestrator.tuning.space import Space, described
from orchestrator.tuning.sweep_state import SweepFolder, SweepState
from orchestrator.tuning.ties import note_ties
from orchestrator.tuning.trials import Trials
from orchestrator.tuning.tuner import run_trials
from orchestrator.tuning.winner import BEST_CONFIG, NothingLearnt, choose_winner, deliver_winner
from orchestrator.workflows.report import write_report
from orchestrator.workflows.train import emit_result


def run_sweep(
    space: Space,
    new_pool: Callable[..., SweepPool] = Pool,
    *,
    report: Callable[[Path], None] | None = write_report,
) -> SweepRecord:
    with events.gathering_warnings() as warnings, ExitStack() as held:
        check_tracking(config := space.config)
        check_judge(config.blind_test.judge)
        for warning in idle_key_warnings(config):
            events.warn(warning)
        space.config = config = config.model_copy(update={"output": lasting_output(config)})
        path, mirror = held.enter_context(
            opened(run_location(config), config.parallel.wait_minutes)
        )
        (folder := SweepFolder(path)).read_sweep()  # Refuses a run's folder before locking it.
        if not folder.has_stepped():
            checks.refuse_secrets(space)
        held.enter_context(folder.locked())

        state, stored = open_state(space, folder)
        if stored and (winner := finished_winner(state, stored)):
            delete_replaced(config, mirror)
            _show_result(stored, winner, folder, mirror)
            return stored

        trials = Trials(state)
        if stored:
            check_lone_winner(state, stored, trials)
        checked = checks.check_trials(state, trials)
        if not stored or len(state.trials) > len(stored.trials):
            checks.refuse_unlike_losses(space, checked)
        check_ranking(state.space.settings.rank_by, checked[0])
        (referee := Referee(state, trials)).review()
        events.emit(SweepStarted(state))
        checks.warn_of_idle_settings(state, checked[0])

        with _recording(state, warnings, report), tracked(state.config, path):
            private = held.enter_context(connected(verbose=events.verbose.get()))
            passes = _passes(state, trials, checked, new_pool, mirror)
            with closing(groups := passes.groups):
                for inputs in checked if private else ():
                    inputs.model.download_weights()
                if state.runnable:
                    run_trials(state, trials, referee, passes)
                rank_finalists(state, trials, groups)
                best = choose_winner(state)
                note_ties(best, state, trials, groups)
                winner = deliver_winner(
                    best, trials.inputs(best.number, best.params), state, groups
                )
        delete_replaced(config, mirror)
        _show_result(result := state.record(), winner, folder, mirror)
        return result


def _passes(
    state: SweepState,
    trials: Trials,
    checked: list[Inputs],
    new_pool: Callable[..., SweepPool],
    mirror: Mirror | None,
) -> Passes:
    """On as many worker groups as the GPUs hold, or as `sweep.concurrent` needs; on CPU, one a node."""
    largest = max(checked, key=lambda inputs: inputs.lora_rank)
    with new_pool(largest.config, largest.model, mirror=mirror) as pool:
        largest = checks.check_cluster(pool, largest, checked, trials)
        cpu_nodes = pool.cpu_nodes(largest.layout)
        hardware = pool.survey() or Hardware(on_gpu=not cpu_nodes)
    settings, size = state.space.settings, max(state.space.size, len(state.trials))
    asked = settings.concurrent and math.ceil(settings.concurrent / (settings.together or 1))
    most = min(size, asked or cpu_nodes or size)
    sharers = most if cpu_nodes else 1
    groups = WorkerGroups(
        state, most, lambda inputs: pool.sibling(inputs.config, inputs.model, sharers)
    )
    return Passes(state, groups, largest, hardware)


@contextmanager
def _recording(
    state: SweepState, warnings: list[str], report: Callable[[Path], None] | None
) -> Iterator[None]:
    """However the block ends, short of SIGKILL, sweep.json and the report say how."""
    try:
        state.write()
        yield
        state.status = "finished"
    except KeyboardInterrupt:
        state.status = "interrupted"
        events.say("Interrupted. The same command goes on from here.")
        raise
    except Exception as error:
        state.status, state.error = "failed", str(error)
        if isinstance(error, InputError | NothingLearnt):
            raise
        cause, _ = explain_error(error)
        raise RunFailed(f"{cause}\nThe same command goes on from here.") from error
    finally:
        state.warnings = list(dict.fromkeys(state.warnings + warnings))
        for trial in state.trials:
            if trial.status == "running":
                trial.status = "paused"
        with suppress(OSError):  # The disk may be the cause.
            state.write()
        if report:
            report(state.folder.path)


def _show_result(
    sweep: SweepRecord, winner: Record, folder: SweepFolder, mirror: Mirror | None
) -> None:
    best = sweep.best
    assert best is not None
    events.emit(SweepFinished(sweep))
    emit_result(winner, folder, mirror)
    again = folder.path / BEST_CONFIG
    events.say(f"That is trial {best.number}, {described(best.params)}. Its config: {again}")
