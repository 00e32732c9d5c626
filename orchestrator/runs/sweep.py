"""sweep.json: the trials and how far each has come. With their folders, it is a sweep's whole state."""

from typing import Any, Literal, Self

from orchestrator.runs.documents import Document, Part
from orchestrator.runs.record import Record, RunEnding
from orchestrator.runs.recorded_config import ConfigField

SweepStatus = Literal["running", "finished", "failed", "interrupted"]
TrialStatus = Literal["waiting", "running", "paused", "pruned", "failed", "out_of_time", RunEnding]


class Trial(Part):
    number: int
    params: dict[str, Any]
    folder: str
    status: TrialStatus
    steps: int
    planned_steps: int
    best_step: int | None
    best_val_loss: float | None
    rung_losses: list[float]
    """At each rung that it reached, its lowest validation loss since step 0."""
    error: str | None

    @classmethod
    def new(cls, number: int, params: dict[str, Any]) -> Self:
        return cls(
            number=number,
            params=params,
            folder=f"trials/{number:03}",
            status="waiting",
            steps=0,
            planned_steps=0,
            best_step=None,
            best_val_loss=None,
            rung_losses=[],
            error=None,
        )

    @property
    def finished(self) -> bool:
        return self.status not in ("waiting", "running", "paused")

    @property
    def can_win(self) -> bool:
        broken = self.status in ("failed", "diverged")
        return bool(self.rung_losses or self.best_step) and not broken

    def owns(self, record: Record) -> bool:
        """Whether a sweep's record is this trial's. It stays the last winner's while the sweep goes on."""
        best = record.best
        return bool(best and (best.step, best.val_loss) == (self.best_step, self.best_val_loss))


class SweepRecord(Document):
    KIND = "a sweep's record"
    REMEDY = (
        "Put back a whole copy, or sweep again with name=ANOTHER. "
        "Each folder in trials/ is still a run."
    )

    name: str
    status: SweepStatus
    error: str | None
    best: Trial | None
    steps_run: int
    steps_unpruned: int
    seconds: float
    hints: list[str]
    warnings: list[str]
    rungs: list[int]
    trials: list[Trial]
    config: ConfigField
