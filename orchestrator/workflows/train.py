"""`raysft train`: checks everything that can be checked without a worker, then makes an attempt."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from orchestrator import events
from orchestrator.config.idle_keys import idle_key_warnings
from orchestrator.config.schema import Config
from orchestrator.errors import RunFailed, WouldChange
from orchestrator.evaluation.judge import check_judge
from orchestrator.pool.cluster import connected
from orchestrator.pool.pool import Pool
from orchestrator.pool.protocol import NewPool
from orchestrator.runs.delivery import result_of
from orchestrator.runs.endings import explain_nothing_learnt
from orchestrator.runs.events import RunFinished, RunStarted
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.identity import begun_run, warn_of_changed_test
from orchestrator.runs.mirror import Mirror
from orchestrator.runs.output import lasting_output, opened, place_of, run_location
from orchestrator.runs.record import Record
from orchestrator.runs.replacing import delete_replaced
from orchestrator.runs.resuming import mend_finished, refuse_to_start_again
from orchestrator.runs.tokens import store_tokens
from orchestrator.tracking import tracked
from orchestrator.training.attempt import Attempt, new_attempt
from orchestrator.training.inputs import Checker
from orchestrator.training.placement import with_chosen_layout
from orchestrator.training.takeover import take_over
from orchestrator.workflows.report import write_report


def train_run(
    config: Config,
    new_pool: NewPool = Pool,
    *,
    until_step: int | None = None,
    must_learn: bool = True,
    report: Callable[[Path], None] | None = write_report,
) -> Record:
    """Trains or resumes. `report` gets the folder of a run that has ended, well or badly."""
    with events.gathering_warnings() as warnings, ExitStack() as held:
        config = config.model_copy(update={"output": lasting_output(config)})
        location = run_location(config)
        path, mirror = held.enter_context(opened(location, config.parallel.wait_minutes))
        _check_command(config, folder := RunFolder(path))
        inputs = Checker().check(config, begun_run(folder, config), folder)

        pool = held.enter_context(new_pool(inputs.config, inputs.model, mirror=mirror))
        inputs = with_chosen_layout(inputs, pool)
        attempt = replace(new_attempt(inputs, folder), must_learn=must_learn)
        record = attempt.record
        record.follow_warnings(warnings)

        held.enter_context(folder.locked())
        if finished := take_over(attempt):
            _keep_finished(finished, attempt)
            record = finished
        else:
            refuse_to_start_again(folder, record, attempt.cadence, inputs.model.save_tokenizer)
            with _published(attempt, report):
                attempt.run(pool, until_step)
        if record.status == "finished":
            delete_replaced(config, mirror)
            emit_result(record, folder, mirror)
        return record


def sharing_ray(new_pool: NewPool, *, local: bool = False) -> AbstractContextManager[object]:
    """For a command of several runs, so that Ray starts once. Other pools need none."""
    return (
        connected(verbose=events.verbose.get(), local=local) if new_pool is Pool else nullcontext()
    )


def emit_result(record: Record, folder: RunFolder, mirror: Mirror | None) -> None:
    events.emit(RunFinished(record, place_of(result_of(folder, record), mirror)))


def _check_command(config: Config, folder: RunFolder) -> None:
    if folder.sweep_file.exists():
        raise WouldChange(
            f"{folder.path} holds a sweep. `raysft sweep` goes on with it; to train, choose another name."
        )
    if config.sweep:
        events.warn("`train` ignores the `sweep` section; `raysft sweep` runs it.")
    for warning in idle_key_warnings(config):
        events.warn(warning)
    check_judge(config.blind_test.judge)


def _keep_finished(finished: Record, attempt: Attempt) -> None:
    """Nothing is trained or tested again. What is missing or damaged in the folder is mended."""
    folder = attempt.folder
    if attempt.must_learn and finished.best_step == 0:
        raise RunFailed(explain_nothing_learnt(finished))
    mend_finished(folder, finished, attempt.inputs.model.save_tokenizer)
    store_tokens(attempt.inputs.data, folder, finished)
    attempt.inputs.lineage.store(folder, finished)
    events.say(
        f"{folder.path} has already finished. To train again, choose another name, or add --replace."
    )
    warn_of_changed_test(finished, attempt.record)


@contextmanager
def _published(attempt: Attempt, report: Callable[[Path], None] | None) -> Iterator[None]:
    """The trackers follow the run within, and its report is drawn however it ends."""
    folder, record, trackers = attempt.folder, attempt.record, ExitStack()

    def track(event: object) -> None:
        if isinstance(event, RunStarted):  # Its curve is rewound by then: a tracker cannot go back.
            trackers.enter_context(tracked(attempt.inputs.config, folder.path))

    try:
        with trackers, events.listening(track):
            yield
    finally:
        with suppress(OSError):
            folder.write_progress(record)  # With what the trackers said as they ended.
        if report and record.status != "paused":
            report(folder.path)
