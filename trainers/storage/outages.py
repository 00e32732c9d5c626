"""A store's or the hub's failures: those that last, and outages, which are waited out."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 15.0
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)


class StoreDown(Exception):
    """The store did not answer for as long as it was given."""


class StoreRefused(Exception):
    """The store answered that the bucket, the object or the right to it is lacking."""


class NotStored(StoreRefused):
    """The object is absent."""


def _is_store_down(error: BaseException) -> bool:
    return isinstance(error, StoreDown)


class Patience:
    """Each outage has `seconds` from its first failure, however long the transfer has run."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._furthest = seconds, 0
        self._deadline: float | None = None
        self._heard = time.monotonic()

    def reached(self, position: int) -> None:
        """New ground ends an outage. Old ground only stops its clock, or a transfer that always
        breaks at one place would start over for ever."""
        now = time.monotonic()
        if position > self._furthest:
            self._furthest, self._deadline = position, None
        elif (deadline := self._deadline) is not None:
            self._deadline = deadline + now - self._heard
        self._heard = now

    def tried(
        self, action: Callable[[], T], is_outage: Callable[[BaseException], bool] = _is_store_down
    ) -> T:
        back_off = tenacity.wait_exponential(FIRST_PAUSE, max=LONGEST_PAUSE)
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type() & tenacity.retry_if_exception(is_outage),
            before=self._note_try,
            after=self._note_failure,
            wait=lambda state: min(back_off(state), self._seconds_left()),
            stop=lambda _state: self._seconds_left() <= 0,
            sleep=time.sleep,
            reraise=True,
        )(action)

    def _note_try(self, _state: tenacity.RetryCallState) -> None:
        self._heard = time.monotonic()

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        if self._deadline is None:  # A new outage, whose pauses start short again.
            self._deadline, state.attempt_number = time.monotonic() + self._seconds, 1

    def _seconds_left(self) -> float:
        return self._seconds if self._deadline is None else self._deadline - time.monotonic()
