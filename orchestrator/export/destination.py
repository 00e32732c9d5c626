"""The folder that an export goes into. It never overwrites what it did not write."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.files.atomic import sync, write_json
from orchestrator.models.model import EXPORT_FILE
from trainers.checkpoints.state import file_sizes
from trainers.events import WorkerError

MANIFEST_FORMAT = 1
# Inside the target, which may be a mount point or the current folder and so cannot be renamed.
STAGING = ".unfinished"


def check_destination(target: Path) -> None:
    """It may be new, empty, or an earlier export that nobody has changed."""
    if target.exists() and not target.is_dir():
        raise InputError(f"--to: {target} is a file. Name a new or empty folder.")
    ours, written = _exported(target)
    for path in target.rglob("*"):
        name = path.relative_to(target)
        if path.is_dir() or name.parts[0] == STAGING or (ours and str(name) == EXPORT_FILE):
            continue
        status = path.lstat()
        if ours.get(str(name)) != status.st_size or status.st_mtime_ns > written:
            raise InputError(
                f"{target} holds {name}, which is not as an export left it. "
                "Name a new or empty folder with --to."
            )


def _exported(target: Path) -> tuple[dict[str, int], int]:
    """The sizes of an earlier export's files, and when it was written."""
    try:
        manifest = json.loads((target / EXPORT_FILE).read_text(encoding="utf-8"))
        ours = dict(manifest["files"]) if manifest["format"] == MANIFEST_FORMAT else {}
        return ours, (target / EXPORT_FILE).stat().st_mtime_ns
    except (OSError, ValueError, KeyError, TypeError):
        return {}, 0


@contextmanager
def drafting(target: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Gives a folder to fill. Until that is done, an earlier export stays whole."""
    from safetensors import SafetensorError

    staging, is_new = target / STAGING, not target.exists()
    lock, draft = FileLock(staging / "lock"), staging / "files"
    try:
        staging.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another export is writing {target}. Wait for it.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {target} ({error.strerror}). Name another folder with --to."
        ) from None
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
        manifest |= {"format": MANIFEST_FORMAT, "files": file_sizes(draft)}
        write_json(draft / EXPORT_FILE, manifest)
        check_destination(target)
        _replace_contents(draft, target)
    except WorkerError as error:
        raise InputError(str(error)) from None
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"The export to {target} failed: {first_line(error)}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()
        if is_new:
            with suppress(OSError):
                target.rmdir()


def _replace_contents(draft: Path, target: Path) -> None:
    """Old and new files never stand together, where a loader would take them for one model."""
    for path in draft.rglob("*"):
        sync(path)
    earlier = {Path(name).parts[0] for name in _exported(target)[0]}
    for old in sorted(target.iterdir(), key=lambda path: path.name == EXPORT_FILE):
        if old.is_file():
            old.unlink()
        elif (draft / old.name).exists() or old.name in earlier:
            shutil.rmtree(old)
    for new in sorted(draft.iterdir(), key=lambda path: path.name != EXPORT_FILE):
        new.rename(target / new.name)
    sync(target)
