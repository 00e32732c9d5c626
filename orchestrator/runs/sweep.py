"""sweep.json: the trials and how far each has come. With their folders, it is a sweep's whole state."""

from typing import Any, Literal, Self

from pydantic import Field

from orchestrator.runs.documents import Document, Part
from orchestrator.runs.record import Record, RunEnding
from orchestrator.runs.recorded_config import ConfigField

MOST_NAMED = 10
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
    """At each rung that it reached and at its end, its lowest loss since step 0 on the rows scored."""
    rung_steps: list[int] = Field(default_factory=list)
    """The step of each of those. It is 0, or absent, for one that the first release noted."""
    error: str | None
    score: float | None = None
    """A finalist's, by `sweep.rank_by`."""
    ranking_error: float | None = None
    """In a sweep of `train.beta`, the share of validation pairs that its best step ranks wrong."""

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
            rung_steps=[],
            error=None,
        )

    @property
    def finished(self) -> bool:
        return self.status not in ("waiting", "running", "paused")

    @property
    def broken(self) -> bool:
        return self.status in ("failed", "diverged")

    @property
    def trained_to_end(self) -> bool:
        return self.status in ("completed", "early_stopped")

    @property
    def can_win(self) -> bool:
        return bool(self.rung_losses or self.best_step) and not self.broken

    @property
    def loss(self) -> float | None:
        """Its best validation's, or its last rung's if it was pruned before it had validated."""
        unvalidated = self.rung_losses and not self.best_step and not self.trained_to_end
        best = self.best_val_loss if self.ranking_error is None else self.ranking_error
        return self.rung_losses[-1] if unvalidated else best

    @property
    def measure(self) -> str:
        """What `loss` is."""
        return "share ranked wrong" if self.ranking_error is not None else "validation loss"

    def note_rung(self, rung: int, step: int, loss: float) -> None:
        self.rung_losses = [*self.rung_losses[:rung], loss]
        self.rung_steps = [*(self.rung_steps + [0] * rung)[:rung], step]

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
    tied: list[int] = Field(default_factory=list)
    """The numbers of the other trials that the validation rows cannot tell from the best."""
    together: int = 1
    """The most trials that have shared a pass."""
    steps_run: int
    steps_unpruned: int
    seconds: float
    hints: list[str]
    warnings: list[str]
    rungs: list[int]
    averages: bool = False
    """Whether its rungs score averaged weights. Those of the first release's sweeps do not."""
    rung_schedule: list[int] | None = None
    """The `train.steps` and `train.eval_every` that the rungs are for. A trial may have others."""
    trials: list[Trial]
    config: ConfigField

    @property
    def measure(self) -> str:
        """What the trials are compared by."""
        return self.trials[0].measure if self.trials else "validation loss"

    def rank_of(self, trial: Trial) -> int:
        """0 for a full fine-tune."""
        lora = self.config.lora
        return int(trial.params.get("lora.rank", lora.rank if lora else 0))

    def ties_in_words(self) -> str | None:
        if not (self.best and self.tied):
            return None
        tied = [self.trials[number - 1] for number in self.tied]
        names = f"trial{'s' * (len(tied) > 1)} {', '.join(map(str, self.tied[:MOST_NAMED]))}"
        names += f" and {len(tied) - MOST_NAMED} more" * (len(tied) > MOST_NAMED)
        text = f"The validation rows cannot tell {names} from the winner."
        smallest = min([self.best, *tied], key=self.rank_of)
        if rank := self.rank_of(smallest):
            whose = "the winner's" if smallest is self.best else f"that of trial {smallest.number}"
            text += f" The smallest rank among them is {rank}, {whose}."
        return text
