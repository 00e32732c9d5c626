"""Finds the step that a run goes on from, whatever has become of its folder."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator import events
from orchestrator.errors import WouldChange
from orchestrator.runs.checkpoints import (
    CURVE_FILE,
    make_whole,
    read_state,
    restore_curve,
    stored_curve,
    weight_files,
)
from orchestrator.runs.delivery import SaveTokenizer, restore_result, result_of, usable_result
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.parts import Best
from orchestrator.runs.record import Metrics, Record
from trainers.checkpoints.state import CheckpointState
from trainers.schedule import Cadence, Progress


@dataclass(frozen=True)
class Start:
    progress: Progress | None = None
    """None is the very beginning."""
    checkpoint: Path | None = None
    """None also when no step is left to take."""


def rewind(
    folder: RunFolder, record: Record, cadence: Cadence, save_tokenizer: SaveTokenizer
) -> Start:
    """To the newest whole checkpoint whose best step is on disk too. Afterwards, the result is that
    of the record's `best`, or there is neither."""
    _keep_only_the_trained_result(folder, record, save_tokenizer)
    result, ended = result_of(folder, record), ended_progress(folder, record, cadence)
    for step in reversed(folder.checkpoint_steps()):
        if ended and step < ended.step:
            break
        state = read_state(folder, step)
        if (
            state
            and make_whole(folder, state, state.file_sizes.keys() - {CURVE_FILE}, result)
            and _agrees_with_curve(folder, state)
            and _has_best(folder, record, state.progress)
        ):
            restore_curve(folder, state)
            return Start(state.progress, folder.checkpoint(step))
        # Set aside, not deleted: the fault may be the mount's, and the files may be wanted.
        aside = folder.checkpoints / f"damaged-{step:06}-{folder.staging.name}"
        folder.checkpoint(step).rename(aside)
        events.warn(
            f"The checkpoint of step {step}, or its best step's, is damaged. It is now {aside}."
        )
    if ended:
        return Start(ended)
    restore_curve(folder, None)
    return Start()


def ended_progress(folder: RunFolder, record: Record, cadence: Cadence) -> Progress | None:
    """If training has ended and the record's `best` is its outcome, so that no checkpoint is needed."""
    if not (best := record.best):
        return None
    if record.trained_to_end:
        return Progress(record.last_step, best.step, best.val_loss, cadence.patience or 0)
    progress = _replayed(folder.read_metrics())
    return progress if cadence.ending(progress) and Best.of(progress) == best else None


def refuse_to_start_again(
    folder: RunFolder, record: Record, cadence: Cadence, save_tokenizer: SaveTokenizer
) -> None:
    """Whoever deleted the checkpoints kept the result, and may not know that steps were left."""
    result, best = result_of(folder, record), record.best
    if any(folder.checkpoints.glob("*")) or not (best and best.step and result.exists()):
        return
    if not ended_progress(folder, record, cadence):
        problem = f"stopped at step {record.last_step} of {cadence.steps}"
    elif restore_result(folder, record, save_tokenizer).as_trained:
        return
    else:
        problem = f"has a {result.name}/ that is not as training left it"
    raise WouldChange(
        f"{folder.path} {problem}, and its checkpoints are gone, so it cannot go on. {result} "
        f"(step {best.step}) stays as it is, for `raysft eval`, `chat` and `export`. To train "
        "from step 0, move that folder out of the run, or use name=ANOTHER."
    )


def mend_finished(
    folder: RunFolder, record: Record, save_tokenizer: SaveTokenizer | None = None
) -> None:
    """For a finished run's folder or a sweep's: makes whole the result, the tokenizer, the best
    checkpoint and the curve, each from the others. Refuses if the result is lost."""
    record = record.model_copy()
    usable_result(folder, record, save_tokenizer)
    _has_weights(folder, record.best_step, result_of(folder, record))
    if (last := read_state(folder, record.last_step)) and stored_curve(folder, last):
        restore_curve(folder, last)


def _keep_only_the_trained_result(
    folder: RunFolder, record: Record, save_tokenizer: SaveTokenizer
) -> None:
    result = result_of(folder, record)
    condition = restore_result(folder, record, save_tokenizer)
    if result.exists() and not (condition.as_trained and record.best):
        events.warn(f"{result} is not as training left it. It is now {folder.set_aside(result)}.")
        condition = restore_result(folder, record, save_tokenizer)
    if condition.lost:
        record.lose_result()


def _has_best(folder: RunFolder, record: Record, progress: Progress) -> bool:
    if progress.best_step == progress.step:
        return True
    saved = _has_weights(folder, progress.best_step or 0, result_of(folder, record))
    return saved or record.best == Best.of(progress)


def _has_weights(folder: RunFolder, step: int, spare: Path) -> bool:
    state = read_state(folder, step)
    return state is not None and make_whole(folder, state, weight_files(state), spare)


def _agrees_with_curve(folder: RunFolder, state: CheckpointState) -> bool:
    """A state of format 1 has no checksum, but a curve with no gap says the same things."""
    curve = folder.read_metrics(state.progress.step)
    if state.checksums or sum("loss" in line for line in curve) != state.progress.step:
        return True
    losses = {line["step"]: line["val_loss"] for line in curve if "val_loss" in line}
    best = state.progress.best_val_loss
    return losses.get(state.progress.best_step, best) == best


def _replayed(curve: Metrics) -> Progress:
    """As of the last validation."""
    progress = Progress()
    for line in curve:
        if "val_loss" in line:
            progress.step = line["step"]
            progress.record_validation(line["val_loss"])
    return progress
