"""A sweep's folder, and the state that its driver keeps in sweep.json."""

import shutil
import time
from pathlib import Path

from orchestrator.errors import InputError, WouldChange
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.recorded_config import RecordedConfig
from orchestrator.runs.sweep import SweepRecord, SweepStatus, Trial
from orchestrator.tuning.policy import Order
from orchestrator.tuning.space import Params, Space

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
            raise WouldChange(f"{self.path} holds a run of `raysft train`. Choose another name.")
        return stored

    def has_stepped(self) -> bool:
        folders = map(RunFolder, self.path.glob("trials/*"))
        return any(line["step"] for folder in folders for line in folder.read_metrics())

    def forget_trials(self) -> None:
        shutil.rmtree(self.path / "trials", ignore_errors=True)
        self.forget_start()


class SweepState:
    """With the trials' folders, it is all that a new driver needs to go on."""

    def __init__(self, space: Space, folder: SweepFolder, stored: SweepRecord | None) -> None:
        self.space, self.config, self.folder = space, space.config, folder
        self.trials = [trial.model_copy(deep=True) for trial in stored.trials] if stored else []
        self.rungs = stored.rungs if stored else []
        self.rung_schedule = stored.rung_schedule if stored else None
        self.averages = stored.averages if stored else True
        self.together = stored.together if stored else 1
        self.orders: dict[int, Order] = {}
        """What the policy wants of trials just now, by their numbers."""
        self.tied: list[int] = []
        self.hints: list[str] = []
        self.warnings = stored.warnings if stored else []
        self.status: SweepStatus = "running"
        self.error: str | None = None
        self._unknown_fields = (stored.model_extra if stored else None) or {}
        self._started = time.monotonic() - (stored.seconds if stored else 0)
        for place, trial in enumerate(self.trials):
            if trial.score is not None:  # The finalists may be others by the end.
                trial.score = None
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
        able = [trial for trial in ranked(self.trials) if trial.can_win]
        finalists = [trial for trial in able if trial.score is not None]
        return max(finalists or able[:1], key=lambda trial: trial.score or 0, default=None)

    @property
    def undrawn(self) -> int:
        """How many trials Optuna has yet to draw."""
        return max(0, self.space.size - len(self.trials)) * (self.space.search == "optuna")

    @property
    def unfinished(self) -> int:
        return self.undrawn + sum(not trial.finished for trial in self.trials)

    @property
    def runnable(self) -> int:
        """How many of those do not wait at a rung."""
        return self.undrawn + len(self.orders)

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
            tied=self.tied,
            together=self.together,
            steps_run=sum(trial.steps for trial in self.trials),
            steps_unpruned=sum(trial.planned_steps for trial in self.trials),
            seconds=round(self.seconds, 1),
            hints=self.hints,
            warnings=self.warnings,
            rungs=self.rungs,
            averages=self.averages,
            rung_schedule=self.rung_schedule,
            trials=self.trials,
            config=RecordedConfig.of(self.config),
            **self._unknown_fields,
        )

    def write(self) -> None:
        self.record().write(self.folder.sweep_file)


def ranked(trials: list[Trial]) -> list[Trial]:
    """Best first. Those that have yet to do better than the base go by their rungs."""
    return sorted(
        trials, key=lambda t: (not t.can_win, not t.best_step, t.loss or 0, -t.steps, t.number)
    )
