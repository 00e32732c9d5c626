"""Keeps an export away from what it reads, and from what any run that it can see still needs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.models.model import Model
from orchestrator.runs.documents import Document
from orchestrator.runs.names import MARKERS
from orchestrator.runs.parts import RecordedModel
from orchestrator.runs.result import Result
from trainers.job import ModelSpec

RUN_PARTS = (
    "adapter", "model", "checkpoints", "tokenizer", "tokens", "trials", "evals", "predictions",
    "start", ".staging",
)  # fmt: skip


class _Neighbour(Document):
    """So little of a record or a sweep's that one which is damaged elsewhere is still protected."""

    config: dict[str, Any]
    model: RecordedModel | None = None


def refuse_overlap(target: Path, result: Result, base: Path | None) -> None:
    """`base` is the folder that the base's files are read from."""
    real, home = _real(target), _real(result.folder.path)
    if home.is_relative_to(real):
        _refuse(target, f"{'is' if real == home else 'holds'} the run itself")
    for run in (home, *filter(_is_run, real.parents)):
        for part in RUN_PARTS:
            if _overlap(real, run / part, home=None):
                _refuse(target, f"overlaps {run / part}, which that run needs")
    for key, path in _inputs(result.config.recorded(), base):
        if _overlap(real, path, home):
            _refuse(target, f"overlaps {path}, which is this run's {key}")
    held = Model(result.config.model, ModelSpec(real))
    for run, record in _neighbours(home, real):
        for key, path in _inputs(record.config):
            if _overlap(real, path, home):
                _refuse(target, f"overlaps {path}, which is the {key} of {run}")
        if record.model and _is_moved_base(held, record.model):
            _refuse(target, f"holds the base of {run}, which was at {record.model.path}")


def _is_moved_base(held: Model, base: RecordedModel) -> bool:
    """Once a project has moved, or a run has been fetched, only the weights can tell."""
    gone = Path(base.path).is_absolute() and not os.path.exists(base.path)  # noqa: PTH110
    with suppress(InputError, OSError, ValueError, LookupError):  # The folder may hold anything.
        return gone and held.has_weights_of(base.document())
    return False


def _refuse(target: Path, problem: str) -> None:
    raise InputError(f"The export's folder, {target}, {problem}. Name another folder with --to.")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links.


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / marker) for marker in MARKERS)  # noqa: PTH110 (never raises)


def _overlap(real: Path, needed: Path, home: Path | None) -> bool:
    """A run that itself lies in a needed folder may hold its own exports."""
    found = _real(needed)
    own = home is not None and real.is_relative_to(home) and home.is_relative_to(found)
    if found.is_relative_to(real) or (real.is_relative_to(found) and not own):
        return True
    # Its files may be links, as in the hub's cache.
    return any(_real(inner).is_relative_to(real) for inner in needed.glob("*") if not own)


def _inputs(config: dict[str, Any], base: Path | None = None) -> Iterator[tuple[str, Path]]:
    if base:
        yield "model.path", base
    for section in ("model", "data", "blind_test", "sweep"):
        for key, value in (config.get(section) or {}).items():
            yield from ((f"{section}.{key}", path) for path in _paths_in(value))


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, str) and value.startswith("/") and os.path.exists(value):  # noqa: PTH110
        yield Path(value)
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(inner)


def _neighbours(home: Path, real: Path) -> Iterator[tuple[Path, _Neighbour]]:
    """The records of the runs and sweeps beside this one, and beside those that hold it or the export."""
    outputs = {run.parent for run in (home, *filter(_is_run, (*home.parents, *real.parents)))}
    files = (file for output in outputs for name in MARKERS for file in output.glob(f"*/{name}"))
    for file in sorted(files):
        with suppress(InputError):
            if record := _Neighbour.read(file):
                yield file.parent, record
