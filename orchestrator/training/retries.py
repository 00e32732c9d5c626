"""The one loop that tries work again, and which failures it does that for."""

from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, wait_exponential

from orchestrator.errors import ChosenAgain, MachineFault, WorkersLost
from trainers.faults import is_machine_fault

Value = TypeVar("Value")
# Lost workers are replaced at once. A full disk or a store that is down needs time.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10, 300


class Retries:
    """The count starts again whenever the run has got further, so a long run may fail often."""

    def __init__(self, limit: int) -> None:
        self._limit, self._furthest = limit, -1
        self._faults: list[bool] = []

    def run(
        self,
        work: Callable[[], Value],
        on_retry: Callable[[Exception, float], None],
        saved_step: Callable[[], int] = lambda: 0,
        fault_of: Callable[[Exception], BaseException | None] = lambda error: error,
    ) -> Value:
        """Gives what `work` gives, or raises its last error.

        `on_retry` gets each error that is tried again, and the pause that is about to begin.
        `fault_of` gives what to judge an error by, or None if it is final.
        """
        retried: list[tuple[Exception, float]] = []

        def again(state: RetryCallState) -> bool:
            error = state.outcome.exception() if state.outcome else None
            if not isinstance(error, Exception) or (fault := fault_of(error)) is None:
                return False
            if (pause := self.pause_after(fault, saved_step())) is not None:
                retried[:] = [(error, pause)]
            return pause is not None

        return Retrying(
            retry=again, wait=lambda _: retried[0][1], before_sleep=lambda _: on_retry(*retried[0])
        )(work)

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
        return _back_off(pauses) if pauses else 0


def _back_off(pauses: int) -> float:
    """By our count, since tenacity's own never starts again."""
    state = RetryCallState(Retrying(), None, (), {})
    state.attempt_number = pauses
    return wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, exp_base=3)(state)
