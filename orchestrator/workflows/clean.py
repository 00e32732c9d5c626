"""`raysft clean`: deletes the checkpoints that finished runs no longer need."""

from pathlib import Path

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.files.remote import store_at
from orchestrator.runs.delivery import is_as_delivered, note_checksums
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.names import MARKERS
from orchestrator.runs.output import opened
from orchestrator.runs.sweep import SweepRecord
from orchestrator.wording import size_text
from orchestrator.workflows.listing import run_folders
from trainers.storage.stores import is_uri

PATIENCE_MINUTES = 1


def clean(place: str, *, everything: bool, dry_run: bool) -> None:
    """`place` is a run, a sweep, or an output that holds some."""
    total = 0
    for location in _locations(place):
        try:
            with (
                opened(location, PATIENCE_MINUTES) as (path, _),
                RunFolder.of_any_kind(path).locked(),
            ):
                freed = _clean(path, everything=everything, dry_run=dry_run)
        except (InputError, OSError) as error:
            events.say(f"{location}: kept. {error}")
            continue
        total += freed
        events.say(f"{location}: {size_text(freed) if freed else 'no checkpoints to delete'}")
    events.say(f"{'This would free' if dry_run else 'Freed'} {size_text(total)}.", "strong")


def _locations(place: str) -> list[Path | str]:
    if not is_uri(place):
        found: list[Path | str] = list(run_folders(Path(place)))
    else:
        with store_at(place := place.rstrip("/")) as store:
            files = [Path(name) for name in store.listing() if Path(name).name in MARKERS]
        inner = sorted({f"{place}/{file.parent}" for file in files if len(file.parts) == 2})
        found = [place] if any(len(file.parts) == 1 for file in files) else [*inner]
    if not found:
        raise InputError(
            f"{place} holds no run. Name a run, or the folder that the config calls `output`."
        )
    return found


def _clean(path: Path, *, everything: bool, dry_run: bool) -> int:
    home = RunFolder(path)
    if sweep := SweepRecord.read(home.sweep_file):
        if sweep.status != "finished":
            raise InputError("It has not finished.")
        _check_result(home)
        # A trial that is paused goes on from its checkpoints if the sweep is extended.
        trials = map(RunFolder, sorted(path.glob("trials/*/")))
        folders = [trial for trial in trials if everything or _is_delivered(trial)]
    else:
        _check_result(home)
        record, folders = home.read_record(), [home]
        can_go_on = (
            record and record.config.train.schedule == "constant" and record.ending == "completed"
        )
        if can_go_on and home.checkpoint_steps() and not everything:
            raise InputError(
                "Its learning rate is constant, so it can train on from them. Add --all."
            )
    freed = sum(map(_own_bytes, folders))
    if not dry_run:
        for folder in (home, *folders):
            _store_checksums(folder)
        for folder in folders:
            folder.drop_checkpoints()
    return freed


def _store_checksums(folder: RunFolder) -> None:
    """Without its checkpoint, nothing else could tell that such a result was damaged."""
    if (record := folder.read_record()) and record.checksums is None:
        note_checksums(folder, record)
        folder.write_record(record)


def _check_result(folder: RunFolder) -> None:
    if not (record := folder.read_record()) or record.status != "finished":
        raise InputError("It has not finished.")
    if not _is_delivered(folder):
        raise InputError(
            "Its result is not known to be as training left it, so a checkpoint may be the only "
            "whole copy. Its `train` or `sweep` command checks and mends it."
        )


def _is_delivered(folder: RunFolder) -> bool:
    record = folder.read_record()
    if not record or record.status != "finished":
        return False
    note_checksums(folder, record)
    return is_as_delivered(folder, record)


def _own_bytes(folder: RunFolder) -> int:
    return sum(file.stat().st_size for file in folder.checkpoints.rglob("*") if file.is_file())
