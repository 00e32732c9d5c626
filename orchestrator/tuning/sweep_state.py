"""A sweep's folder, and the ledger in which its driver keeps sweep.json."""

import shutil
import threading
import time
from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.recorded_config import RecordedConfig
from orchestrator.runs.sweep import SweepRecord, SweepStatus, Trial
from orchestrator.tuning.space import Params

# The cause may be gone when the command is given again.
TRIED_AGAIN = ("failed", "out_of_time")


class SweepFolder(RunFolder):
    """Once it has a winner, it is that winner's run folder too."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.marker = self.sweep_file

    def read_sweep(self) -> SweepRecord | None:
        stored = SweepRecord.read(self.sweep_file)
        if stored is None and self.has_stepped():
            raise InputError(f"{self.sweep_file} is gone. {SweepRecord.REMEDY}")
        if stored is None and self.record_file.exists():
            raise InputError(f"{self.path} holds a run of `raysft train`. Choose another name.")
        return stored

    def has_stepped(self) -> bool:
        folders = map(RunFolder, self.path.glob("trials/*"))
        return any(line["step"] for folder in folders for line in folder.read_metrics())

    def forget_trials(self) -> None:
        shutil.rmtree(self.path / "trials", ignore_errors=True)
        self.forget_start()


class Ledger:
    def __init__(self, config: Config, folder: SweepFolder, stored: SweepRecord | None) -> None:
        self.folder, self.config = folder, config
        self.trials = [trial.model_copy(deep=True) for trial in stored.trials] if stored else []
        self.rungs = stored.rungs if stored else []
        self.hints: list[str] = []
        self.warnings = stored.warnings if stored else []
        self.status: SweepStatus = "running"
        self.error: str | None = None
        self._unknown_fields = (stored.model_extra if stored else None) or {}
        self._started = time.monotonic() - (stored.seconds if stored else 0)
        self._writing = threading.Lock()
        for place, trial in enumerate(self.trials):
            if not self.folder_of(trial).path.exists():
                # Its losses stand for no weights, and nothing tells what data they were taken on.
                self.trials[place] = Trial.new(trial.number, trial.params)
            elif not trial.finished or trial.status in TRIED_AGAIN:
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
        self.trials.append(trial := Trial.new(len(self.trials) + 1, params))
        return trial

    def folder_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.folder.path / trial.folder)

    def record(self) -> SweepRecord:
        return SweepRecord(
            format=SweepRecord.FORMAT,
            name=self.config.name,
            status=self.status,
            error=self.error,
            best=self.best,
            steps_run=sum(trial.steps for trial in self.trials),
            steps_unpruned=sum(trial.planned_steps for trial in self.trials),
            seconds=round(self.seconds, 1),
            hints=self.hints,
            warnings=self.warnings,
            rungs=self.rungs,
            trials=self.trials,
            config=RecordedConfig.of(self.config),
            **self._unknown_fields,
        )

    def write(self) -> None:
        with self._writing:
            self.record().write(self.folder.sweep_file)
