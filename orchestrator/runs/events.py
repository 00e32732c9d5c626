"""The events of a run, for listeners that need more than a line of text."""

from dataclasses import dataclass
from typing import Any

from orchestrator.events import Warned
from orchestrator.runs.record import Record
from orchestrator.runs.scores import Scores
from orchestrator.runs.served import ServedScores


@dataclass(frozen=True)
class RunStarted:
    """Once for a command, when the folder has been rewound to the step that it goes on from."""

    record: Record


@dataclass(frozen=True)
class WorkersReady:
    record: Record


class SetupWarned(Warned):
    """Of how the workers have to run this architecture, whatever its size and its data."""


@dataclass(frozen=True)
class Validated:
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Tested:
    """By `raysft eval`."""

    scores: Scores


@dataclass(frozen=True)
class RunFinished:
    record: Record
    result: str
    """The folder or URI of its adapter or model."""


@dataclass(frozen=True)
class TestedServed:
    scores: ServedScores
