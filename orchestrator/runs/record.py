"""record.json, and each change of state that it goes through."""

import statistics
import time
import uuid
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field, PlainSerializer, PrivateAttr

from orchestrator.runs.documents import Document, Part
from orchestrator.runs.parts import (
    Ancestor,
    Best,
    Checksums,
    Failure,
    GitState,
    Performance,
    RecordedData,
    RecordedModel,
    RecordedPlan,
    RecordedShortfall,
    RecordedTemplate,
    Schedule,
    Setup,
    Stage,
    TrainingAnswers,
    TrialOrigin,
    Worker,
)
from orchestrator.runs.recorded_config import ConfigField, RecordedConfig
from orchestrator.runs.scores import Scores

Status = Literal["running", "paused", "finished", "failed", "interrupted"]
AttemptStatus = Literal[Status, "killed", "moved"]
RunEnding = Literal["completed", "early_stopped", "diverged"]
Moment = Annotated[AwareDatetime, Field, PlainSerializer(datetime.isoformat)]
Metrics = list[dict[str, Any]]
"""Lines of metrics.jsonl."""

CARRIED_OVER = (
    "attempts", "warnings", "hardware", "plan", "setup", "performance", "best", "last_step",
    "checksums",
)  # fmt: skip


class RecordedAttempt(Part):
    id: str
    started: Moment
    status: AttemptStatus
    cause: str | None
    workers: int | None
    from_step: int
    to_step: int
    steps_lost: int
    seconds: float
    parallel: dict[str, Any]
    ended: Moment | None = None
    """Absent if its driver was killed."""


class Record(Document):
    name: str
    status: Status
    error: Failure | None
    ending: RunEnding | None
    best: Best | None
    last_step: int
    blind_test: Scores | None
    warnings: list[str]
    config: ConfigField
    schedule: Schedule
    model: RecordedModel
    template: RecordedTemplate
    data: RecordedData
    training_answers: TrainingAnswers
    git: GitState | None = None
    versions: dict[str, str]
    hardware: list[Worker] | None
    plan: RecordedPlan | None
    setup: Setup | None
    performance: Performance
    attempts: list[RecordedAttempt]
    steps_lost: int = 0
    useful_share: float = 0.0
    trial: TrialOrigin | None = None
    lineage: list[Ancestor] = Field(default_factory=list)
    """The stages that it started from, the first one first."""
    out_of_memory: list[RecordedShortfall] = Field(default_factory=list)
    checksums: Checksums | None = None

    _attempt_began: float = PrivateAttr(0.0)
    _heard: Sequence[str] = PrivateAttr(())

    @property
    def full(self) -> bool:
        """Whether its result is a model, and no adapter."""
        return self.config.lora is None

    @property
    def starting_adapter(self) -> str | None:
        """Its hash."""
        return self.lineage[-1].adapter_sha256 if self.lineage else None

    @property
    def trained_to_end(self) -> bool:
        return self.ending in ("completed", "early_stopped")

    @property
    def best_step(self) -> int:
        """0 until a step has lowered the validation loss."""
        return self.best.step if self.best else 0

    def leaked_rows(self, scores: Scores) -> int:
        """How many of the scored rows are known to have been trained on. The first release scored all."""
        own = self.data.test
        if scores.seen_rows is not None or own is None or own.audit.exact_leaks is None:
            return 0
        same_rows = (scores.data or own).token_sha256 == own.token_sha256
        return own.audit.exact_leaks.count if same_rows else 0

    def carry_over(self, previous: "Record") -> None:
        """Goes on from an earlier driver's record."""
        for name in (*CARRIED_OVER, *(previous.model_extra or ())):
            setattr(self, name, getattr(previous, name))
        ended = previous.trained_to_end and previous.schedule.steps == self.schedule.steps
        self.ending = previous.ending if ended else None

    def join_sweep(self, origin: TrialOrigin) -> None:
        self.trial = origin

    def follow_warnings(self, heard: Sequence[str]) -> None:
        """`heard` is a listener that began with the command, before there was a record."""
        self._heard = heard

    def begin_attempt(self) -> None:
        self._attempt_began = time.monotonic()
        for earlier in self.attempts:
            if earlier.status == "running":
                earlier.status, earlier.cause = "killed", "The driver was killed."
        attempt = RecordedAttempt(
            id=uuid.uuid4().hex[:12],
            started=_now(),
            status="running",
            cause=None,
            workers=None,
            from_step=self.last_step,
            to_step=self.last_step,
            steps_lost=0,
            seconds=0.0,
            parallel=self.config.stored["parallel"],
        )
        self.attempts.append(attempt)

    def resume(self, step: int, before: Metrics) -> None:
        """`before` is the curve as the last attempt left it."""
        self.last_step = self.attempts[-1].from_step = step
        if earlier := next((a for a in self.attempts[-2::-1] if a.workers), None):
            # A killed driver last wrote its record at a checkpoint.
            unrecorded = [line for line in before if line["step"] > earlier.to_step]
            earlier.seconds += _seconds(unrecorded)
            earlier.to_step = max([earlier.to_step, *(line["step"] for line in unrecorded)])
            earlier.steps_lost += sum(line["step"] > step and "loss" in line for line in before)

    def note_workers(self, workers: Iterable[object]) -> None:
        self.hardware = [Worker.model_validate(worker) for worker in workers]
        self.attempts[-1].workers = len(self.hardware)

    def note_plan(self, summary: dict[str, Any], peak_bytes: float) -> None:
        self.plan = RecordedPlan.model_validate(summary)
        self.performance.predicted_memory_gib = peak_bytes / 2**30

    def note_setup(self, chosen: dict[str, Any]) -> Setup:
        assert self.plan is not None
        self.setup = Setup(**chosen, recompute=self.plan.recompute)
        return self.setup

    def note_step(self, step: int) -> None:
        self.last_step = step

    def note_peak_memory(self, peak_bytes: int) -> None:
        self.performance.peak_memory_gib = peak_bytes / 2**30

    def note_shortfalls(self, met: Iterable[RecordedShortfall]) -> None:
        self.out_of_memory = [*self.out_of_memory, *met]

    def note_warnings(self, warnings: Iterable[str]) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def note_blind_test(self, scores: Scores) -> None:
        self.blind_test = scores

    def note_progress(self, metrics: Metrics) -> None:
        """Useful time is that of the steps and validations in the curve as it stands."""
        self.note_warnings(self._heard)
        if steps := [line for line in metrics if "step_seconds" in line]:
            seconds = [line["step_seconds"] for line in steps]
            self.performance.step_seconds = statistics.median(seconds)
            self.performance.tokens_per_second = sum(s["tokens"] for s in steps) / sum(seconds)
        self.attempts[-1].to_step = self.last_step
        self.attempts[-1].seconds = round(time.monotonic() - self._attempt_began, 3)
        spent = sum(attempt.seconds for attempt in self.attempts)
        self.steps_lost = sum(attempt.steps_lost for attempt in self.attempts)
        self.useful_share = min(1.0, _seconds(metrics) / spent) if spent else 0.0

    def deliver(self, best: Best, checksums: Checksums) -> None:
        self.best, self.checksums = best, checksums

    def lose_result(self) -> None:
        """Its steps have to be taken again."""
        self.best = self.checksums = self.ending = None

    def end_training(self, ending: RunEnding) -> None:
        self.ending = ending

    def end_attempt(self, status: AttemptStatus, cause: str | None = None) -> None:
        attempt = self.attempts[-1]
        attempt.status, attempt.cause, attempt.ended = status, cause, _now()

    def end(self, status: Status) -> None:
        """This driver's work, and its last attempt."""
        self.status = status
        self.end_attempt(status, self.error.message if self.error else None)

    def fail(self, stage: Stage, message: str) -> None:
        self.status, self.error = "failed", Failure(stage=stage, message=message)

    def finish(self) -> None:
        self.status = "finished"

    def become_winner(self, config: RecordedConfig, data: RecordedData) -> None:
        """A trial's record becomes its sweep's, which has the blind test still to take."""
        self.name, self.config, self.data, self.status = config.name, config, data, "running"
        self.trial = None
        self.model_fields_set.discard("trial")


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _seconds(metrics: Metrics) -> float:
    return float(sum(line.get("step_seconds", 0) + line.get("val_seconds", 0) for line in metrics))
