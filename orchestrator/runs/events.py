"""The events of a run, for listeners that need more than a line of text."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RunStarted:
    record: dict[str, Any]


@dataclass(frozen=True)
class WorkersReady:
    record: dict[str, Any]


@dataclass(frozen=True)
class Validated:
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Tested:
    """By `raysft eval`."""

    scores: dict[str, Any]


@dataclass(frozen=True)
class RunFinished:
    record: dict[str, Any]
    result: str
    """The folder or URI of its adapter or model."""
