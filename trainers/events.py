"""What the workers tell the driver, in order, from rank 0."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Ending = Literal["completed", "early_stopped", "paused", "diverged"]
Activity = Literal["loading the model", "training", "validating", "answering"]


@dataclass(frozen=True)
class Event:
    member: int | None = field(default=None, kw_only=True)
    """The number of the job that it concerns, among those that share a pass. None is all of them."""


@dataclass(frozen=True)
class Notice(Event):
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Loaded(Event):
    """From here to the job's end, a rank has no reason to stand still for long."""


@dataclass(frozen=True)
class Ready(Event):
    """Training can begin; `setup` is what the workers really chose."""

    setup: dict[str, Any]


@dataclass(frozen=True)
class Measured(Event):
    """One line of metrics.jsonl: a step's, or a validation's."""

    metrics: dict[str, Any]


@dataclass(frozen=True)
class RowLosses(Event):
    """Validation rows' parts of the loss's sum and denominator, from `first` on in `validation_order`."""

    step: int
    first: int
    losses: list[float]
    weights: list[float]
    at_rung: bool = False
    """If not, they are a validation's."""


@dataclass(frozen=True)
class Referenced(Event):
    """Some sequences' log-probabilities under the weights that training starts from."""

    split: str
    sequences: list[int]
    log_probs: list[float]

    def line(self, key: str) -> bytes:
        """As the run stores it, after a checksum. `key` is the job's `reference_key`."""
        fields = {"key": key} | {name: v for name, v in vars(self).items() if name != "member"}
        return b"\n%d %b" % (zlib.crc32(text := json.dumps(fields).encode()), text)


@dataclass(frozen=True)
class Saved(Event):
    step: int
    folder: Path


@dataclass(frozen=True)
class Answer:
    row: int
    tokens: list[int]
    cut_off: bool
    losses: tuple[float, ...] = ()
    """For each of the row's sequences that has labelled tokens, the sum over them."""


@dataclass(frozen=True)
class Answered(Event):
    answers: list[Answer]


@dataclass(frozen=True)
class Outcome:
    """The last event of a job."""

    ending: Ending
    step: int = 0
    peak_memory_bytes: int = 0
    suspect_rows: tuple[int, ...] = ()
    """Training rows of the step that diverged; empty when its validation did."""
    members: tuple["Outcome", ...] = ()
    """For a `SharedJob`, each member's own."""


class WorkerError(Exception):
    """A failure whose message already says what to do."""


class OutOfMemory(WorkerError):
    """An allocation failed. The group must be replaced, as after any failure."""

    def __init__(self, message: str, doing: Activity = "training") -> None:
        super().__init__(message)
        self.doing = doing


Report = Callable[[Event], None]
Monitor = Callable[[str, dict[str, Any]], None]
"""Called on every rank with the job's label and each line of metrics, this rank's own added."""
PauseAsked = Callable[[], bool]
"""True on any one rank makes all save after the step that they are in, and end the job."""
