"""sweep.json: the trials and how far each has come. With their folders, it is a sweep's whole state."""

import json
import shutil
import threading
import time
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.files.atomic import write_json
from orchestrator.runs.folder import SWEEP_FORMAT, RunFolder
from orchestrator.runs.misshapen import check_record
from orchestrator.tuning.space import Params

UNFINISHED = ("waiting", "running", "paused")
# The cause may be gone when the command is given again.
TRIED_AGAIN = ("failed", "out_of_time")
RECORDED_KEYS = ("lora", "parallel", "sweep")


class SweepFolder(RunFolder):
    """Once it has a winner, it is that winner's run folder too."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.marker = self.sweep_file

    def read_record(self) -> dict[str, Any] | None:
        if (record := super().read_record()) is not None:
            check_record(record, self.record_file)
        return record

    def read_sweep(self) -> dict[str, Any] | None:
        stored = self.read_versioned(self.sweep_file, SWEEP_FORMAT)
        if stored is None and self.has_stepped():
            raise InputError(f"{self.sweep_file} is gone. {self._remedy}")
        if stored is None and self.record_file.exists():
            raise InputError(f"{self.path} holds a run of `raysft train`. Choose another name.")
        if stored is not None:
            self._check_fields(stored)
        return stored

    def _check_fields(self, stored: dict[str, Any]) -> None:
        try:
            StoredSweep.model_validate(stored)
            absent = [f"config.{key}" for key in RECORDED_KEYS if key not in stored["config"]]
            for number, trial in enumerate(stored["trials"]):
                absent += [
                    f"trials.{number}.{f.name}" for f in fields(Trial) if f.name not in trial
                ]
            problem = absent and f"{absent[0]}: Field required"
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        if problem:
            raise InputError(f"{self.sweep_file} is damaged ({problem}). {self._remedy}")

    @property
    def _remedy(self) -> str:
        return (
            "Put back a whole copy, or sweep again with name=ANOTHER. "
            f"Each folder in {self.path / 'trials'} is still a run."
        )

    def has_stepped(self) -> bool:
        folders = map(RunFolder, self.path.glob("trials/*"))
        return any(line["step"] for folder in folders for line in folder.read_metrics())

    def forget_trials(self) -> None:
        shutil.rmtree(self.path / "trials", ignore_errors=True)
        self.forget_start()


@dataclass
class Trial:
    __pydantic_config__ = ConfigDict(extra="forbid")

    number: int
    params: Params
    folder: str
    status: str = "waiting"
    steps: int = 0
    planned_steps: int = 0
    best_step: int | None = None
    best_val_loss: float | None = None
    rung_losses: list[float] = field(default_factory=list)
    """At each rung that it reached, its lowest validation loss since step 0."""
    error: str | None = None

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def can_win(self) -> bool:
        return bool(self.rung_losses or self.best_step) and self.status not in (
            "failed",
            "diverged",
        )


class StoredSweep(BaseModel):
    """What a driver reads of sweep.json."""

    status: str
    steps_run: int
    seconds: float
    hints: list[str]
    warnings: list[str]
    rungs: list[int]
    trials: list[Trial]
    config: Config


class Ledger:
    def __init__(self, config: Config, folder: SweepFolder, stored: dict[str, Any] | None) -> None:
        stored = stored or {}
        self.folder, self.config = folder, config
        self.trials = [Trial(**trial) for trial in stored.get("trials", [])]
        self.rungs: list[int] = stored.get("rungs", [])
        self.hints: list[str] = []
        self.warnings: list[str] = stored.get("warnings", [])
        self.status = "running"
        self.error: str | None = None
        self._started = time.monotonic() - stored.get("seconds", 0)
        self._writing = threading.Lock()
        for place, trial in enumerate(self.trials):
            if not self.folder_of(trial).path.exists():
                # Its losses stand for no weights, and nothing tells what data they were taken on.
                self.trials[place] = Trial(trial.number, trial.params, trial.folder)
            elif trial.status in (*UNFINISHED, *TRIED_AGAIN):
                trial.status, trial.error = "waiting", None

    @property
    def seconds(self) -> float:
        """Over all the drivers that have worked on it."""
        return float(time.monotonic() - self._started)

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.can_win), None)

    def ranked(self) -> list[Trial]:
        return sorted(self.trials, key=lambda t: (not t.can_win, t.best_val_loss or 0, -t.steps))

    def add(self, params: Params) -> Trial:
        number = len(self.trials) + 1
        self.trials.append(trial := Trial(number, params, f"trials/{number:03}"))
        return trial

    def folder_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.folder.path / trial.folder)

    def document(self) -> dict[str, Any]:
        config, best = self.config.recorded(), self.best
        document = {
            "format": SWEEP_FORMAT,
            "name": config["name"],
            "status": self.status,
            "error": self.error,
            "best": best and asdict(best),
            "steps_run": sum(trial.steps for trial in self.trials),
            "steps_unpruned": sum(trial.planned_steps for trial in self.trials),
            "seconds": round(self.seconds, 1),
            "hints": self.hints,
            "warnings": self.warnings,
            "rungs": self.rungs,
            "trials": [asdict(trial) for trial in self.trials],
            "config": config,
        }
        return dict(json.loads(json.dumps(document)))

    def write(self) -> None:
        with self._writing:
            write_json(self.folder.sweep_file, self.document())
