"""The events of a sweep."""

from dataclasses import dataclass

from orchestrator.tuning.space import Space
from orchestrator.tuning.sweep_state import Ledger


@dataclass(frozen=True)
class SweepEvent:
    space: Space
    ledger: Ledger


class SweepStarted(SweepEvent):
    pass


class SweepChanged(SweepEvent):
    """Comes often while trials run."""


class SearchEnded(SweepEvent):
    """However it ended."""


class SweepFinished(SweepEvent):
    pass
