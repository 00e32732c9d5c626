"""What a page is drawn from. Nothing is read after this, so what `sharing` takes out stays out."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import Field

from orchestrator.errors import InputError
from orchestrator.runs.documents import Part
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.hiding import record_to_show, sweep_to_show
from orchestrator.runs.latest_test import latest_of, read_evals
from orchestrator.runs.names import PREDICTIONS_FILE, REGRESSION_FILE, SWEEP_FILE
from orchestrator.runs.record import Metrics, Record
from orchestrator.runs.scores import Scores
from orchestrator.runs.sweep import SweepRecord

Curve = tuple[list[int], list[float]]


class Turn(Part):
    role: str
    content: Any = None
    tool_calls: Any = None


class Line(Part):
    """What a page reads of a line of predictions.jsonl or regression.jsonl."""

    source: str
    row: int | None = None
    prompt: list[Turn]
    reference: Any
    references: list[str] = Field(default_factory=list)
    gold: Any
    base: str
    adapter: str
    scores: dict[str, dict[str, float]] = Field(default_factory=dict)

    def scores_of(self, side: str) -> dict[str, float]:
        return self.scores.get(side, {})


@dataclass
class Run:
    label: str
    record: Record
    metrics: Metrics
    predictions: list[Line] = field(default_factory=list)
    regression: list[Line] = field(default_factory=list)
    """These two are of the latest test."""
    evals: dict[str, Scores] = field(default_factory=dict)
    """The scores that `raysft eval` gave this adapter, by name, the newest last."""
    earlier_evals: int = 0
    """How many more it gave to other weights, such as an earlier best step."""

    @property
    def latest_test(self) -> Scores | None:
        return latest_of(self.record, self.evals.values())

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
        attempts = self.record.attempts
        return [
            later.from_step for earlier, later in pairwise(attempts) if earlier.status != "paused"
        ]

    @property
    def tuned(self) -> str:
        return "adapter" if self.record.config.lora else "tuned model"


@dataclass
class Sweep:
    record: SweepRecord
    trials: dict[int, Run]
    """By number; only those that began."""
    winner: Run | None


def read_folder(path: Path) -> Run | Sweep:
    try:
        subject = _read_sweep(path) or _read_run(path)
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
    if (stored := folder.read_record()) is None:
        return None
    record = record_to_show(stored)
    label = f"{trial.sweep} trial {trial.number}" if (trial := record.trial) else record.name
    run = Run(label, record, folder.read_metrics())
    if answers:
        evals = read_evals(path, record)
        run.evals, run.earlier_evals = dict(evals.current), evals.others
        latest = run.latest_test
        home = next((path / "evals" / n for n, one in run.evals.items() if one is latest), path)
        run.predictions = list(read_predictions(home / PREDICTIONS_FILE))
        run.regression = list(read_predictions(home / REGRESSION_FILE))
        for tested in filter(None, [record.blind_test, *run.evals.values()]):
            if leaked := record.leaked_rows(tested):
                tested.leaked_rows = leaked
    return run


def _read_sweep(path: Path) -> Sweep | None:
    if (sweep := SweepRecord.read(path / SWEEP_FILE)) is None:
        return None
    runs = {trial.number: _read_run(path / trial.folder, answers=False) for trial in sweep.trials}
    trials, winner = {number: run for number, run in runs.items() if run}, _read_run(path)
    if not (winner and sweep.best and sweep.best.owns(winner.record)):
        winner = None
    return Sweep(sweep_to_show(sweep), trials, winner)


def read_predictions(file: Path) -> Iterator[Line]:
    """A line that is damaged, or that a kill cut short, is left out."""
    with suppress(FileNotFoundError), file.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with suppress(ValueError):
                yield Line.model_validate(json.loads(line))
