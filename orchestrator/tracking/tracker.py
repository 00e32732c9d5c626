"""What a follower needs of a tracker."""

from collections.abc import Callable
from typing import Literal, Protocol

from orchestrator.tracking.feed import Feed, Scalars

Tell = Callable[[Literal["note", "warning", "progress"], str], None]


class TrackedRun(Protocol):
    def log(self, step: int, values: Scalars) -> None: ...

    def close(self) -> None: ...


class Tracker(Protocol):
    most_open: int
    """How many runs it can hold open at once."""

    def takes_now(self, feed: Feed) -> bool:
        """If not, it is given that run only at the end."""
        ...

    def open(self, feed: Feed) -> TrackedRun:
        """The run is then sent from its first step, and must end up with each step once."""
        ...
