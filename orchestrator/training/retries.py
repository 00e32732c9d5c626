"""The one loop that tries work again, and which failures it does that for."""

from collections.abc import Callable
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from orchestrator.errors import ChosenAgain, MachineFault, WorkersLost
from trainers.faults import is_machine_fault

Value = TypeVar("Value")
# Lost workers are replaced at once. A full disk or a store that is down needs time.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10, 300


class Retries:
    """The count starts again whenever the run has got further, so a long run may fail often."""

    def __init__(self, limit: int) -> None:
        self._limit, self._furthest, self._pauses = limit, -1, 0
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

        def is_retried(error: BaseException) -> bool:
            fault = fault_of(error) if isinstance(error, Exception) else None
            return fault is not None and self.allows(fault, saved_step())

        def announce(state: Any) -> None:
            on_retry(state.outcome.exception(), state.upcoming_sleep)

        retry = retry_if_exception(is_retried)
        return Retrying(retry=retry, wait=self._pause, before_sleep=announce)(work)

    def allows(self, error: BaseException, saved_step: int) -> bool:
        """Counts the error, and says whether there is to be another try."""
        if isinstance(error, ChosenAgain):  # Not counted: the choices run out by themselves.
            self._pauses = 0
            return True
        if not (isinstance(error, MachineFault) or is_machine_fault(error)):
            return False
        if saved_step > self._furthest:
            self._furthest, self._faults = saved_step, []
        self._faults.append(lost := isinstance(error, WorkersLost))
        self._pauses = self._faults.count(lost) - lost
        return len(self._faults) <= self._limit

    def _pause(self, state: RetryCallState) -> float:
        state.attempt_number = self._pauses  # tenacity's own count never starts again.
        back_off = wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, exp_base=3)
        return back_off(state) if self._pauses else 0
