"""The driver's end of one worker group."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from orchestrator.errors import RunFailed, WorkersLost, first_line
from orchestrator.pool.exchange import Exchange, Failure, GroupEnded, GroupShape, Seat, Seated
from trainers.events import Outcome, Report
from trainers.job import Job

POLL_SECONDS, STOP_SECONDS = 1.0, 20.0
# A rank that fails stays connected, so a broken connection means that a process is gone.
BROKEN_CONNECTION = (
    "Connection closed",
    "Connection reset",
    "Broken pipe",
    "remote process exited",
)
WORKER_DIED = "A worker died: it was killed, perhaps for lack of memory, or its node was lost."


class WorkerGroup:
    def __init__(self, shape: GroupShape, env: dict[str, str]) -> None:
        self.seats: list[Seat] = []
        self._unread: deque[Any] = deque()
        self._resources = shape.resources
        self._jobs = 0
        self._busy = False
        self._ended = False
        self._older_groups = set(ray.util.placement_group_table())
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor = ray.remote(num_cpus=0, label_selector=here, max_concurrency=2 * shape.workers + 100)
        self._exchange = actor(Exchange).remote(shape, env)
        self._exchange.host.remote(self._exchange)

    def wait_until_seated(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.seats and time.monotonic() < deadline:
            if isinstance(event := self._next(POLL_SECONDS), Seated):
                self.seats = event.seats
        return bool(self.seats)

    def run(self, job: Job, report: Report, pause_asked: Callable[[], bool]) -> Outcome:
        number, told = self._jobs, False
        self._jobs += 1
        self._busy = True
        self._exchange.submit.remote(job)
        while not isinstance(event := self._next(POLL_SECONDS), Outcome):
            if event is not None:
                report(event)
            if not told and (told := pause_asked()):
                self._exchange.pause.remote(number)
        self._busy = False
        return event

    def stop(self) -> None:
        """Lets Ray Train end the group, so that it leaves no actor or placement group behind."""
        with suppress(RayError):
            if self.seats and not self._ended:
                if self._busy:
                    ray.util.remove_placement_group(self.seats[0].placement_group)
                else:
                    self._exchange.submit.remote(None)
                self._wait_for_end(STOP_SECONDS)
            ray.kill(self._exchange)
            if not self.seats:
                self._remove_unused_reservation()

    def _remove_unused_reservation(self) -> None:
        """Ray Train's, which would otherwise take the nodes as soon as they were free."""
        job = ray.get_runtime_context().get_job_id()
        for key, group in ray.util.placement_group_table().items():
            like_ours = any(self._resources.keys() <= b.keys() for b in group["bundles"].values())
            if key.endswith(job) and key not in self._older_groups and like_ours:
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))

    def _next(self, seconds: float) -> Any:
        try:
            event = self._receive(seconds)
        except RayError as error:
            raise WorkersLost(
                f"The connection to the workers was lost: {first_line(error)}"
            ) from error
        if isinstance(event, Failure):
            if any(sign in event.message for sign in BROKEN_CONNECTION):
                raise WorkersLost(WORKER_DIED, event.traceback)
            where = f"Rank {event.rank}: " if len(self.seats) > 1 else ""
            raise RunFailed(where + event.message, event.traceback)
        if isinstance(event, GroupEnded):
            message = _explain_end(event.error or "")
            raise (WorkersLost if message == WORKER_DIED else RunFailed)(message, event.error)
        return event

    def _receive(self, seconds: float) -> Any:
        if not self._unread:
            self._unread += ray.get(self._exchange.take.remote(seconds))
        event = self._unread.popleft() if self._unread else None
        self._ended |= isinstance(event, GroupEnded)
        return event

    def _wait_for_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._ended and time.monotonic() < deadline:
            self._receive(POLL_SECONDS)


def _explain_end(error: str) -> str:
    if "running low on memory" in error:
        return (
            "Ray killed a worker because its node ran out of host memory. Try a lower data.max_length, "
            "train.micro_batch=1, train.recompute=true, model.quantize=nf4, or parallel.engine=fsdp."
        )
    if "died" in error or "health check" in error:
        return WORKER_DIED
    cause = (error.strip().splitlines() or ["no cause was given"])[-1]
    return f"The worker group ended: {cause}"
