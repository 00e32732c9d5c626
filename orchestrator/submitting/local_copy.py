"""Brings a fetched run into its folder here, and loses nothing that only this machine has."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from orchestrator import events
from orchestrator.errors import RunFailed
from orchestrator.files.text import file_sha256
from orchestrator.runs.documents import Part
from orchestrator.runs.names import (
    MARKERS,
    METRICS_FILE,
    PREDICTIONS_FILE,
    RECORD_FILE,
    REGRESSION_FILE,
    SWEEP_FILE,
)
from orchestrator.runs.parts import Best

MARK = ".fetched"
"""Marks a folder as a copy, and holds the hash of each file as it was fetched."""
SET_ASIDE, REPORT = "local-changes", "report.html"
# What training writes. These must agree with one another, so the cluster's always take their place.
TRAINING_OUTPUT = {
    *MARKERS, METRICS_FILE, PREDICTIONS_FILE, REGRESSION_FILE, REPORT,
    "adapter", "model", "tokenizer", "tokens", "start", "best.yaml", "error.log",
}  # fmt: skip
# Left beside new weights, such a file could be loaded with them.
LOADED_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model")
Hashes = dict[str, str]


class _Attempt(Part):
    id: str


class _Beginning(Part):
    """So little of a record that one which is damaged elsewhere still protects its run."""

    last_step: int
    best: Best | None
    attempts: list[_Attempt]


def update_copy(fetched: Path, folder: Path) -> None:
    """Moves the files of `fetched` into `folder`."""
    _refuse_another_run(fetched, folder)
    folder.mkdir(exist_ok=True)
    (folder / MARK).touch()
    known = _read_mark(folder)
    aside = next(p for n in count(1) if not (p := folder / SET_ASIDE / str(n)).exists())
    # The record comes last, so that it never describes weights that are yet to arrive.
    for part in sorted(_parts(fetched), key=lambda part: part.name in MARKERS):
        new, here = _hashes(fetched, part), _hashes(folder, part)
        last = {name: sha for name, sha in known.items() if Path(name).is_relative_to(part)}
        if new == last and new.keys() <= here.keys():
            if part.name != REPORT and not new.items() <= here.items():
                events.warn(
                    f"{folder / part} was changed or damaged here, and is kept. "
                    "To have the cluster's, move it away and fetch again."
                )
            continue
        ours = [name for name, sha in here.items() if sha in (last.get(name), new.get(name))]
        in_the_way = [name for name in here.keys() - ours if _is_in_the_way(name, part, new)]
        if in_the_way and part.name not in TRAINING_OUTPUT:
            events.warn(
                f"{folder / part} was made or changed here, and is kept. "
                "To have the cluster's too, fetch into another folder."
            )
            continue
        # All the old files go before a new one comes, so an interruption cannot leave a mix.
        for name in in_the_way:
            _move(folder / name, aside / name)
        for name in ours:
            if name != part.as_posix():
                (folder / name).unlink()
        for name in new:
            _move(fetched / name, folder / name)
        known = {name: sha for name, sha in known.items() if name not in last} | new
        (folder / MARK).write_text(json.dumps(known))
    if aside.exists():
        events.warn(f"Files that no fetch is known to have brought were moved to {aside}.")


def _refuse_another_run(fetched: Path, folder: Path) -> None:
    theirs, ours = _first_attempts(fetched), _first_attempts(folder)
    kinds = {(root / SWEEP_FILE).exists() for root in (fetched, folder) if _is_run(root)}
    if len(kinds) > 1 or (ours and ours.isdisjoint(theirs)):
        raise RunFailed(
            f"{folder} holds another run of this name, so nothing was fetched. Move it away or "
            "name another folder, and fetch again with --run none."
        )


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in MARKERS)


def _first_attempts(folder: Path) -> set[str]:
    """Once a run or a trial has taken a step, its first attempt stays through every resume."""
    found: set[str] = set()
    for file in [folder / RECORD_FILE, *folder.glob(f"trials/*/{RECORD_FILE}")]:
        with suppress(OSError, ValueError):
            record = _Beginning.model_validate(json.loads(file.read_bytes()))
            if record.last_step or (record.best and record.best.step):
                found.update(first.id for first in record.attempts[:1])
    return found


def _read_mark(folder: Path) -> Hashes:
    try:
        return dict(json.loads((folder / MARK).read_bytes()))
    except (ValueError, TypeError):  # Then every file that differs is taken to be the user's.
        return {}


def _parts(root: Path, within: Path = Path()) -> Iterator[Path]:
    """What is replaced as one: an adapter, an export, one evaluation, a loose file."""
    for entry in sorted((root / within).iterdir()):
        if entry.is_dir() and (
            entry.name in ("evals", "predictions", "trials") or within.name == "trials"
        ):
            yield from _parts(root, within / entry.name)
        else:
            yield within / entry.name


def _hashes(root: Path, part: Path) -> Hashes:
    """A link is the user's, and is not followed."""
    top = root / part
    paths = top.rglob("*") if top.is_dir() and not top.is_symlink() else [top]
    return {
        path.relative_to(root).as_posix(): "link" if path.is_symlink() else file_sha256(path)
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def _is_in_the_way(name: str, part: Path, new: Hashes) -> bool:
    loaded = part.name in TRAINING_OUTPUT or any(n.endswith(".safetensors") for n in new)
    return name in new or name == part.as_posix() or (loaded and name.endswith(LOADED_SUFFIXES))


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
