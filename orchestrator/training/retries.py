"""Which failures are tried again. Pure."""

from typing import Any

from orchestrator.errors import ChosenAgain, MachineFault, WorkersLost
from orchestrator.planning.fallback import Shortfall
from orchestrator.runs.misshapen import reading_records_of
from trainers.faults import is_machine_fault

# Lost workers are replaced at once. A full disk or a store that is down needs time.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10, 300


def shortfalls_in(record: dict[str, Any] | None) -> list[Shortfall]:
    if record is None:
        return []
    with reading_records_of(record.get("name")):
        return [Shortfall(**entry) for entry in record.get("out_of_memory", ())]


class Retries:
    """The count starts again whenever the run has got further, so a long run may fail often."""

    def __init__(self, limit: int) -> None:
        self._limit, self._furthest = limit, -1
        self._faults: list[bool] = []

    def pause_after(self, error: BaseException, saved_step: int) -> float | None:
        """The seconds to wait before the next try, or None if there is to be none."""
        if isinstance(error, ChosenAgain):  # Not counted: the choices run out by themselves.
            return 0
        lost = isinstance(error, WorkersLost)
        if not (isinstance(error, MachineFault) or is_machine_fault(error)):
            return None
        if saved_step > self._furthest:
            self._furthest, self._faults = saved_step, []
        self._faults.append(lost)
        if len(self._faults) > self._limit:
            return None
        pauses = self._faults.count(lost) - lost
        return (
            min(FIRST_PAUSE_SECONDS * 3.0 ** (pauses - 1), LONGEST_PAUSE_SECONDS) if pauses else 0
        )
