"""A run's published checkpoints: adding one, and knowing which are whole."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.files.atomic import (
    copy_file,
    publish_folder,
    remove_folder,
    sync,
    write_atomically,
)
from orchestrator.runs.damage import looks_damaged
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.record import Metrics
from trainers.checkpoints.state import (
    STATE_FILE,
    WEIGHTS_FOLDER,
    CheckpointState,
    NewerCheckpoint,
    file_sizes,
)
from trainers.storage.checksums import checksums_of

CURVE_FILE = "metrics.json"
# The coarsest clock of a file system.
CLOCK_SECONDS = 2


def publish_checkpoint(folder: RunFolder, draft: Path, keep: int) -> CheckpointState:
    """It takes the curve up to its step with it, so that it never stands without one."""
    sync(folder.metrics_file)
    state = CheckpointState.read(draft)
    (draft / CURVE_FILE).write_text(json.dumps(folder.read_metrics(state.progress.step)))
    state = state.seal(draft, state.checksums)
    publish_folder(draft, folder.checkpoint(state.progress.step), folder.staging)
    for old in folder.checkpoint_steps()[:-keep]:
        if old != state.progress.best_step:
            remove_folder(folder.checkpoint(old), folder.staging)
    return state


def read_state(folder: RunFolder, step: int) -> CheckpointState | None:
    """None if it is missing or damaged."""
    try:
        state = CheckpointState.read(folder.checkpoint(step))
    except NewerCheckpoint:
        raise InputError(
            f"{folder.checkpoint(step)} was written by a newer raysft. Upgrade to resume it."
        ) from None
    except (OSError, ValueError):
        return None
    return state if state.progress.step == step else None


def weights_in(by_name: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's weight files, under the names that they have in the run's result."""
    prefix = f"{WEIGHTS_FOLDER}/"
    return {n.removeprefix(prefix): value for n, value in by_name.items() if n.startswith(prefix)}


def damaged_files(folder: RunFolder, state: CheckpointState, names: Iterable[str]) -> list[str]:
    """Those of `names` that are not as they were written."""
    place = folder.checkpoint(state.progress.step)
    sizes, names = file_sizes(place), list(names)
    sized = [name for name in names if sizes.get(name) == state.file_sizes[name]]
    if state.checksums:
        found = checksums_of(place, sized)
        whole = {name for name in found if found[name] == state.checksums[name]}
    else:
        whole = {name for name in sized if not _spoilt(place, name)}
    return [name for name in names if name not in whole]


def _spoilt(place: Path, name: str) -> bool:
    """Format 1 has no checksums, and its weights were hard-linked to a result that may be edited."""
    status, sealed = (place / name).stat(), (place / STATE_FILE).stat().st_mtime
    if status.st_nlink > 1 and status.st_mtime > sealed + CLOCK_SECONDS:
        return True
    return name.startswith(WEIGHTS_FOLDER) and looks_damaged(place / name)


def weight_files(state: CheckpointState) -> list[str]:
    return [name for name in state.file_sizes if name.startswith(f"{WEIGHTS_FOLDER}/")]


def make_whole(
    folder: RunFolder, state: CheckpointState, names: Iterable[str], spare: Path
) -> bool:
    """Whether those files are whole, once damaged weights have been mended from `spare`."""
    place, damaged = folder.checkpoint(state.progress.step), damaged_files(folder, state, names)
    wanted = weights_in({name: state.checksums.get(name) for name in damaged})
    mended = [name for name, found in checksums_of(spare, wanted).items() if found == wanted[name]]
    for name in mended:
        sync(copy_file(spare / name, place / WEIGHTS_FOLDER / name))
    if mended:
        events.warn(f"{place} was damaged, and has been mended from {spare}.")
    return len(mended) == len(damaged)


def restore_curve(folder: RunFolder, state: CheckpointState | None) -> None:
    """Makes metrics.jsonl the curve up to that checkpoint; None is the start."""
    step = -1 if state is None else state.progress.step
    curve = folder.read_metrics(step)
    if state and (stored := stored_curve(folder, state)) is not None and stored != curve:
        events.warn(f"{folder.metrics_file} was damaged, and is made again from step {step}.")
        curve = stored
    if (lost := step - sum("loss" in line for line in curve)) > 0:
        events.warn(f"{folder.metrics_file} is damaged: the lines of {lost} steps are lost.")
    text = "".join(json.dumps(line) + "\n" for line in curve)
    if not folder.metrics_file.exists() or folder.metrics_file.read_bytes() != text.encode():
        write_atomically(folder.metrics_file, text)


def stored_curve(folder: RunFolder, state: CheckpointState) -> Metrics | None:
    if CURVE_FILE not in state.checksums or damaged_files(folder, state, [CURVE_FILE]):
        return None
    return list(json.loads((folder.checkpoint(state.progress.step) / CURVE_FILE).read_text()))
