"""How many workers an elastic run can have now, and when it should take more."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import ray

from orchestrator.pool.placement import Request, is_placed, reserve
from trainers.events import Event, Measured, Ready

MOST_CLAIMS = 64
COUNTING_SECONDS = 1.5
# Nodes that were asked for together come up one by one, and each growth costs a restart.
GATHERING_SECONDS = 30


class Claims:
    """A placement group for each further step in size. Pending ones are what the autoscaler sees."""

    def __init__(self, request: Request, held: int, sizes: Sequence[int]) -> None:
        self._held, self._sizes = held, sizes
        step = math.gcd(*sizes)
        self._unit = step * math.ceil((sizes[-1] - held) / step / MOST_CLAIMS) or step
        unit = replace(request, workers=self._unit)
        self._pending = [reserve(unit) for _ in range((sizes[-1] - held) // self._unit)]
        self._groups = list(self._pending)

    @property
    def size(self) -> int:
        """The largest legal size that the workers held and the claims granted come to; or 0."""
        self._pending = [group for group in self._pending if not is_placed(group)]
        within = self._held + self._unit * (len(self._groups) - len(self._pending))
        return max((size for size in self._sizes if size <= within), default=0)

    def release(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())
        self._pending = []


def size_available(request: Request, sizes: Sequence[int]) -> int:
    """By claiming them: Ray's own count of free resources includes nodes that have just died."""
    claims = Claims(request, 0, sizes)
    try:
        size, since = 0, time.monotonic()
        while size < sizes[-1] and time.monotonic() - since < COUNTING_SECONDS:
            time.sleep(0.1)
            if (now := claims.size) != size:
                size, since = now, time.monotonic()
        return size
    finally:
        claims.release()


class Growth:
    """Watches one training job, and asks for more nodes for as long as they would repay a restart."""

    def __init__(self, request: Request, sizes: Sequence[int], steps: int, began: float) -> None:
        self._claims = Claims(request, request.workers, sizes)
        self._size, self._most, self._steps, self._began = request.workers, sizes[-1], steps, began
        self._restart_seconds = 0.0
        self._stepped = False
        self._larger_since: float | None = None

    def note(self, event: Event) -> None:
        if isinstance(event, Ready):
            self._restart_seconds = time.monotonic() - self._began
        elif isinstance(event, Measured) and (seconds := event.metrics.get("step_seconds")):
            self._stepped = True
            if (self._steps - event.metrics["step"]) * seconds < self._restart_seconds:
                self.release()

    def due(self) -> bool:
        if (size := self._claims.size) <= self._size:
            return False
        self._larger_since = self._larger_since or time.monotonic()
        gathered = size == self._most or time.monotonic() - self._larger_since > GATHERING_SECONDS
        return gathered and self._stepped

    def release(self) -> None:
        self._claims.release()
