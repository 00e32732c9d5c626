"""A store's or the hub's failures: those that last, and outages, which are waited out."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 15.0


class StoreDown(Exception):
    """The store did not answer for as long as it was given."""


class StoreRefused(Exception):
    """The store answered that the bucket, the object or the right to it is lacking."""


class NotStored(StoreRefused):
    """The object is absent."""


def _is_store_down(error: Exception) -> bool:
    return isinstance(error, StoreDown)


class Patience:
    """Each outage has `seconds` from its first failure, however long the transfer has run."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._pause, self._furthest = seconds, FIRST_PAUSE, 0
        self._deadline: float | None = None
        self._heard = time.monotonic()

    def reached(self, position: int) -> None:
        """New ground ends an outage. Old ground only stops its clock, or a transfer that always
        breaks at one place would start over for ever."""
        now = time.monotonic()
        if position > self._furthest:
            self._furthest, self._deadline, self._pause = position, None, FIRST_PAUSE
        elif (deadline := self._deadline) is not None:
            self._deadline = deadline + now - self._heard
        self._heard = now

    def tried(
        self, action: Callable[[], T], is_outage: Callable[[Exception], bool] = _is_store_down
    ) -> T:
        while True:
            self._heard = time.monotonic()
            try:
                return action()
            except Exception as error:
                now = time.monotonic()
                if self._deadline is None:
                    self._deadline = now + self._seconds
                if (left := self._deadline - now) <= 0 or not is_outage(error):
                    raise
            time.sleep(min(self._pause, left))
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
