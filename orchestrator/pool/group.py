"""The driver's end of one worker group."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator.config.redaction import scrubbed
from orchestrator.errors import WorkersLost, first_line
from orchestrator.pool.draining import drain
from orchestrator.pool.exchange import Exchange
from orchestrator.pool.failures import (
    error_of_end,
    error_of_failure,
    found_nodes_taken,
    may_be_an_echo,
    tells_of_memory,
)
from orchestrator.pool.hosting import Host
from orchestrator.pool.inventory import NODE_ID, are_alive, draining_nodes
from orchestrator.pool.messages import (
    Arrived,
    Assignment,
    Failure,
    GroupEnded,
    GroupShape,
    Joined,
    SpotNotice,
    Unwatched,
    WorkerInfo,
)
from orchestrator.pool.placement import is_placed
from trainers.events import Activity, Loaded, Notice, Outcome, Ready
from trainers.job import AnswerJob

POLL_SECONDS, STOP_SECONDS = 1.0, 20.0
# For Ray Train to start its helpers and the workers' processes.
ARRIVAL_SECONDS = 180
# For Ray Train to notice that a worker was killed, and to tell why.
KILL_REPORT_SECONDS = 10


class WorkerGroup:
    def __init__(
        self,
        shape: GroupShape,
        env: dict[str, str],
        warn: Callable[[str], None] = lambda _text: None,
    ) -> None:
        self.workers: list[WorkerInfo] = []
        self.transports: list[str] = []
        self._shape, self._env, self._warn = shape, env, warn
        self._unread: deque[Any] = deque()
        self._jobs = 0
        self._busy = False
        self._ended = self._reclaimed = self._answering = False
        self._doing: Activity = "loading the model"
        self._due = time.monotonic() + ARRIVAL_SECONDS
        here = {NODE_ID: ray.get_runtime_context().get_node_id()}
        actor = ray.remote(num_cpus=0, label_selector=here)
        exchange = actor(Exchange).options(max_concurrency=5 * shape.workers + 100)
        self._exchange = exchange.remote(shape, env)
        host = actor(Host).options(lifetime="detached").remote(self._exchange, shape)
        self._host_gone = host.until_ended.remote()

    @property
    def draining(self) -> bool:
        """Whether one of its nodes has been given notice."""
        return self._reclaimed or bool(draining_nodes() & set(self._shape.nodes))

    @property
    def overdue(self) -> bool:
        """Whether the workers should have joined by now, or cannot because their nodes were taken."""
        return time.monotonic() > self._due

    def has_joined(self) -> bool:
        """Waits a moment. True once all workers have landed and have reached each other."""
        if isinstance(event := self._next(), Joined):
            self.workers, self.transports = event.workers, event.transports
        elif isinstance(event, Arrived):
            # They hold their nodes, and starting again would only repeat slow imports.
            self._due = time.monotonic() + max(ARRIVAL_SECONDS, self._shape.hang_seconds)
        elif found_nodes_taken(event):
            self._due = 0
        elif not are_alive(self._shape.nodes):  # Ray Train would wait for it for ever.
            raise WorkersLost("A node was lost while its workers were starting.")
        return bool(self.workers)

    def run(
        self, task: Assignment, report: Callable[[Any], None], pause_due: Callable[[], bool]
    ) -> Outcome:
        done = threading.Event()
        # From a thread, because `report` may spend minutes on a checkpoint, and a notice is short.
        watch = threading.Thread(
            target=self._pass_on_pause, args=[self._jobs, pause_due, done], daemon=True
        )
        self._jobs += 1
        self._busy = True
        self._doing, self._answering = "loading the model", isinstance(task.job, AnswerJob)
        self._exchange.submit.remote(task)
        watch.start()
        try:
            while not isinstance(event := self._next(), Outcome):
                if event is not None:
                    report(event)
        finally:
            done.set()
            watch.join()
        self._busy = False
        return event

    def is_healthy(self) -> bool:
        """For a group that has stood idle."""
        try:
            self._take(0)
        except RayError:
            return False
        return not self._unread and are_alive(self._shape.nodes) and not self.draining

    def _pass_on_pause(
        self, job: int, pause_due: Callable[[], bool], done: threading.Event
    ) -> None:
        while not done.is_set():
            with suppress(RayError):
                if pause_due():
                    self._exchange.pause.remote(job)
                    return
            done.wait(POLL_SECONDS / 2)

    def release(self) -> None:
        """Gives the nodes back at once. Ray Train's helpers end by themselves a moment later."""
        with suppress(RayError):
            if self.workers:
                reservation = self.workers[0].placement_group
                if not self._busy:
                    self._send_home(reservation)
                ray.util.remove_placement_group(reservation)
        ray.kill(self._exchange)

    def _send_home(self, reservation: Any) -> None:
        """So that Ray Train shows the run as finished, and not as failed."""
        self._exchange.submit.remote(None)
        deadline = time.monotonic() + STOP_SECONDS
        while is_placed(reservation) and time.monotonic() < deadline:
            time.sleep(0.1)

    def has_ended(self, seconds: float = STOP_SECONDS) -> bool:
        """Waits for Ray Train to be done with the group."""
        with suppress(RayError):
            try:
                ray.get(self._host_gone, timeout=seconds)
            except GetTimeoutError:
                return False
        return True

    def _next(self) -> Any:
        try:
            event = self._receive()
            if isinstance(event, Failure):
                event = self._cause_of(event)
        except RayError as error:
            raise WorkersLost(
                f"The connection to the workers was lost: {first_line(error)}"
            ) from error
        # A library may quote a variable's value in its error, which is then recorded.
        if isinstance(event, Failure | GroupEnded | Notice):
            event = replace(event, **scrubbed(vars(event), self._env))
        if isinstance(event, Failure):
            raise error_of_failure(event, self._shape.workers)
        if isinstance(event, GroupEnded) and not found_nodes_taken(event):
            on_cpu = bool(self.workers) and not self.workers[0].hardware["gpu"]
            raise error_of_end(event, self._doing if on_cpu else None)
        if isinstance(event, Ready):
            self._doing = "training"
        elif isinstance(event, Loaded) and self._answering:
            self._doing = "answering"
        return event

    def _cause_of(self, failure: Failure) -> Failure | GroupEnded:
        """A rank that has run out of memory may be heard after the peers whose collective it broke."""
        if not may_be_an_echo(failure):
            return failure
        on_cpu = "GPU" not in self._shape.resources
        deadline = time.monotonic() + (KILL_REPORT_SECONDS if on_cpu else POLL_SECONDS)
        while not self._ended and (self._unread or time.monotonic() < deadline):
            if tells_of_memory(event := self._receive()):
                cause: Failure | GroupEnded = event
                return cause
        return failure

    def _receive(self) -> Any:
        if not self._unread:
            self._take(POLL_SECONDS)
        event = self._unread.popleft() if self._unread else None
        self._ended |= isinstance(event, GroupEnded)
        return event

    def _take(self, seconds: float) -> None:
        """What concerns the nodes, and no job, is dealt with here."""
        host_gone = self.has_ended(0)  # Asked first, so that the host's own last word is heard.
        for event in ray.get(self._exchange.take.remote(seconds)):
            if isinstance(event, SpotNotice):
                self._reclaimed = True
                self._warn(drain(event))
            elif isinstance(event, Unwatched):
                self._warn(event.warning)
            else:
                self._unread.append(event)
        if host_gone and not self._unread:
            self._unread.append(GroupEnded("The actor that ran Ray Train died."))
