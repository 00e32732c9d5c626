"""What a tracker must do. It speaks to the user through `events.say` and `events.warn`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from orchestrator.config.tracking_section import TrackingSection
from orchestrator.tracking.feed import Feed, Scalars

Log = Callable[[int, Scalars], None]
"""Takes a step, and its values by name."""


class Tracker(ABC):
    """It is made in its own process. The driver imports it too, so it imports its library late."""

    name: str
    most_open = 1
    """How many runs it can hold open at once."""
    variables: tuple[str, ...] = ()
    """Those that it cannot do without, in the environment."""
    tries_again = False
    """Whether it is started anew, a while after it has failed."""

    def __init__(self, settings: TrackingSection, folder: Path) -> None:
        self.settings, self.folder = settings, folder

    @staticmethod
    @abstractmethod
    def requirements(settings: TrackingSection) -> dict[str, str]:
        """The modules that it needs, each with how to install it."""

    @staticmethod
    def fallback(settings: TrackingSection) -> TrackingSection | None:
        """The settings for a second try, if it has not taken everything by the end."""
        return None

    def takes_now(self, feed: Feed) -> bool:
        """If not, it is given that run only at the end."""
        return True

    def flush(self) -> None:  # noqa: B027 (most send by themselves)
        """There is nothing more to log for now."""

    @abstractmethod
    def open(self, feed: Feed) -> AbstractContextManager[Log]:
        """The run is then sent from its first step, and must end up with each step once."""
