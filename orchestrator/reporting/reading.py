"""What a page is drawn from. Nothing is read after this, so what `sharing` takes out stays out."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.runs.folder import SWEEP_FORMAT, RunFolder
from orchestrator.runs.hiding import record_to_show, sweep_to_show
from orchestrator.runs.names import (
    PREDICTIONS_FILE,
    SWEEP_FILE,
)
from orchestrator.runs.scores import is_of_current_adapter, is_of_trial, leaked_rows

Curve = tuple[list[int], list[float]]


@dataclass
class Run:
    label: str
    record: dict[str, Any]
    metrics: list[dict[str, Any]]
    predictions: list[dict[str, Any]] = field(default_factory=list)
    regression: list[dict[str, Any]] = field(default_factory=list)
    evals: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The scores that `raysft eval` gave this adapter, by name, the newest last."""
    earlier_evals: int = 0
    """How many more it gave to other weights, such as an earlier best step."""

    def curve(self, name: str) -> Curve:
        lines = [
            line
            for line in self.metrics
            if isinstance(line.get(name), int | float) and math.isfinite(line[name])
        ]
        return [line["step"] for line in lines], [line[name] for line in lines]

    @property
    def restarts(self) -> list[int]:
        """The steps that it went on from. A trial's pause between rungs is no restart."""
        attempts = self.record["attempts"]
        return [
            later["from_step"]
            for earlier, later in pairwise(attempts)
            if earlier.get("status") != "paused" and "from_step" in later
        ]

    @property
    def tuned(self) -> str:
        return "adapter" if self.record["config"]["lora"] else "tuned model"


@dataclass
class Sweep:
    document: dict[str, Any]
    trials: dict[int, Run]
    """By number; only those that began."""
    winner: Run | None


def read_folder(path: Path) -> Run | Sweep:
    try:
        subject = _read_sweep(path) if (path / SWEEP_FILE).exists() else _read_run(path)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from None
    if subject is None:
        inside = sorted(path.glob("*/record.json"))
        hint = f"such as {inside[0].parent}" if inside else "<output>/<name>"
        raise InputError(
            f"{path} is not a run: it has no record.json or sweep.json. Name the folder, {hint}."
        )
    return subject


def _read_run(path: Path, *, answers: bool = True) -> Run | None:
    folder = RunFolder(path)
    try:
        record = folder.read_record()
    except InputError as error:
        raise InputError(str(error).removesuffix(" Choose another name or output.")) from None
    if record is None:
        return None
    record = record_to_show(record)
    trial = record.get("trial")
    label = f"{trial['sweep']} trial {trial['number']}" if trial else record.get("name", "run")
    run = Run(label, record, list(_lines(folder.metrics_file)))
    if answers:
        run.predictions = list(_lines(path / PREDICTIONS_FILE))
        run.regression = list(_lines(path / "regression.jsonl"))
        scores = sorted(path.glob("evals/*/scores.json"), key=lambda file: file.stat().st_mtime)
        evals = {file.parent.name: _document(file) for file in scores}
        run.evals = {n: one for n, one in evals.items() if is_of_current_adapter(one, n, record)}
        run.earlier_evals = len(evals) - len(run.evals)
        for tested in filter(None, [record["blind_test"], *run.evals.values()]):
            if leaked := leaked_rows(tested, record):
                tested["leaked_rows"] = leaked
    return run


def _read_sweep(path: Path) -> Sweep:
    document = _document(file := path / SWEEP_FILE)
    try:
        if document["format"] > SWEEP_FORMAT:
            raise InputError(f"{file} was written by a newer raysft. Upgrade to open it.")
        folders = {trial["number"]: path / trial["folder"] for trial in document["trials"]}
    except (KeyError, TypeError):
        raise InputError(f"{file} is not a sweep's record.") from None
    runs = {number: _read_run(folder, answers=False) for number, folder in folders.items()}
    trials, winner = {number: run for number, run in runs.items() if run}, _read_run(path)
    if winner and not is_of_trial(winner.record, document["best"]):
        winner = None
    return Sweep(sweep_to_show(document), trials, winner)


def _document(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (ValueError, TypeError):
        raise InputError(f"{file} is not the JSON that raysft wrote.") from None


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short is left out."""
    with suppress(FileNotFoundError), file.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)
