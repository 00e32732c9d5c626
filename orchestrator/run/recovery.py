"""Which failures are tried again. Pure."""

from orchestrator.errors import WorkersLost
from trainers.faults import is_machine_fault

# Lost workers are replaced at once. A full disk or a store that is down needs time.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10, 300


class Retries:
    """The count starts again whenever the run has got further, so a long run may fail often."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used, self._furthest = limit, 0, -1

    def pause_after(self, error: BaseException, saved_step: int) -> float | None:
        """The seconds to wait before the next try, or None if there is to be none."""
        if not (isinstance(error, WorkersLost) or is_machine_fault(error)):
            return None
        self._used = 1 if saved_step > self._furthest else self._used + 1
        self._furthest = max(self._furthest, saved_step)
        if self._used > self._limit:
            return None
        waited = self._used - 1 - isinstance(error, WorkersLost)
        return (
            0 if waited < 0 else float(min(FIRST_PAUSE_SECONDS * 3**waited, LONGEST_PAUSE_SECONDS))
        )
