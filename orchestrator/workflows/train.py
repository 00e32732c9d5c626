"""`raysft train`: checks everything that can be checked without a worker, then makes an attempt."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache

from orchestrator import events
from orchestrator.config.idle_keys import idle_key_warnings
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, RunFailed
from orchestrator.pool.pool import Pool
from orchestrator.runs.delivery import result_of
from orchestrator.runs.endings import explain_nothing_learnt
from orchestrator.runs.events import RunFinished
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.identity import (
    begun_run,
    warn_of_changed_test,
)
from orchestrator.runs.mirror import Mirror
from orchestrator.runs.output import lasting_output, opened, place_of, run_location
from orchestrator.runs.record import Record
from orchestrator.runs.resuming import mend_finished, refuse_to_start_again
from orchestrator.runs.tokens import store_tokens
from orchestrator.tracking import tracked
from orchestrator.training.attempt import (
    Attempt,
    new_attempt,
    take_over,
)
from orchestrator.training.inputs import Checker, with_chosen_layout
from orchestrator.workflows.report import write_report


def train_run(config: Config, until_step: int | None = None, *, must_learn: bool = True) -> Record:
    with events.gathering_warnings() as warnings:
        config = config.model_copy(update={"output": lasting_output(config)})
        with opened(run_location(config), config.parallel.wait_minutes) as (path, mirror):
            return _train(config, RunFolder(path), mirror, until_step, must_learn, warnings)


def _train(
    config: Config,
    folder: RunFolder,
    mirror: Mirror | None,
    until_step: int | None,
    must_learn: bool,
    warnings: list[str],
) -> Record:
    if folder.sweep_file.exists():
        raise InputError(
            f"{folder.path} holds a sweep. `raysft sweep` goes on with it; to train, choose another name."
        )
    if config.sweep:
        events.warn("`train` ignores the `sweep` section; `raysft sweep` runs it.")
    for warning in idle_key_warnings(config):
        events.warn(warning)
    checker, previous = Checker(), begun_run(folder, config)
    with Pool(config, checker.model(config, previous), mirror=mirror) as pool:
        inputs = with_chosen_layout(checker.check(config, previous, folder), pool)
        attempt = replace(new_attempt(inputs, folder), must_learn=must_learn)
        with folder.locked():
            save_tokenizer = attempt.model.save_tokenizer
            if finished := take_over(attempt):
                if must_learn and finished.best_step == 0:
                    raise RunFailed(explain_nothing_learnt(finished))
                mend_finished(folder, finished, save_tokenizer)
                store_tokens(attempt.data, folder, finished)
                _show_finished(finished, attempt.record, folder, mirror)
                return finished
            refuse_to_start_again(folder, attempt.record, attempt.cadence, save_tokenizer)
            _run_tracked(attempt, pool, until_step, warnings)
        if attempt.record.status == "finished":
            emit_result(attempt.record, folder, mirror)
    return attempt.record


def _run_tracked(attempt: Attempt, pool: Pool, until_step: int | None, warnings: list[str]) -> None:
    path, trackers = attempt.folder.path, ExitStack()
    # Not before the metrics are rewound: a tracker cannot take a step back.
    track = cache(lambda: trackers.enter_context(tracked(attempt.config, path)))
    try:
        with trackers:
            attempt.run(pool, until_step, restarts=True, warnings=warnings, on_rewound=track)
    finally:
        with suppress(OSError):
            attempt.write_record()  # With what the trackers said as they ended.
        if attempt.record.status != "paused":
            write_report(path)


def _show_finished(
    previous: Record, wanted: Record, folder: RunFolder, mirror: Mirror | None
) -> None:
    events.say(f"{folder.path} has already finished. To train again, choose another name.")
    warn_of_changed_test(previous, wanted)
    emit_result(previous, folder, mirror)


def emit_result(record: Record, folder: RunFolder, mirror: Mirror | None) -> None:
    events.emit(RunFinished(record, place_of(result_of(folder, record), mirror)))
