"""The events of a sweep."""

from dataclasses import dataclass

from orchestrator.runs.sweep import SweepRecord
from orchestrator.tuning.sweep_state import SweepState


@dataclass(frozen=True)
class SweepEvent:
    state: SweepState


class SweepStarted(SweepEvent):
    pass


class SweepChanged(SweepEvent):
    """Comes often while trials run."""


class SearchEnded(SweepEvent):
    """However it ended."""


@dataclass(frozen=True)
class SweepFinished:
    sweep: SweepRecord
