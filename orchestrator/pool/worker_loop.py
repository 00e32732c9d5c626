"""What each Ray Train worker runs: it joins the process group, then takes jobs until sent home."""

import gc
import itertools
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from orchestrator.errors import first_line
from orchestrator.pool import spot
from orchestrator.pool.checkpoint_transfer import NodeFerry
from orchestrator.pool.gauges import Gauges
from orchestrator.pool.heartbeat import PULSE_SECONDS, take_pulse
from orchestrator.pool.messages import Assignment, Failure, Reclaimed, Seat, Seated, Unwatched
from orchestrator.pool.rendezvous import take_seat
from trainers.events import Outcome, OutOfMemory, WorkerError
from trainers.faults import is_machine_fault
from trainers.job import CollectiveJob
from trainers.storage.stores import StoreDown, StoreRefused


class _SharedGpusBackend(Backend):
    # NCCL must see a node's other GPUs to use the links between them.
    share_cuda_visible_devices = True


@dataclass
class SharedGpus(BackendConfig):
    """Not TorchConfig: that listens on every interface, and starts the group before `env` is set."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend


class Outbox:
    """Sends events in order, from a thread, so that no step waits for Ray."""

    def __init__(self, exchange: Any, rank: int) -> None:
        self._exchange, self._rank = exchange, rank
        self._queue: queue.Queue[Any] = queue.Queue()
        self.flush = self._queue.join
        _keep_running(self._send)

    def put(self, event: Any) -> None:
        self._queue.put(_failure(self._rank, event) if isinstance(event, Exception) else event)

    def _send(self) -> None:
        while True:
            events = [self._queue.get()]
            while not self._queue.empty():
                events.append(self._queue.get())
            ray.get(self._exchange.post.remote(events))
            for _ in events:
                self._queue.task_done()


class Server:
    def __init__(self, exchange: Any, outbox: Outbox, ranks: Any, seats: list[Seat]) -> None:
        self._exchange, self._outbox, self._ranks, self._seats = exchange, outbox, ranks, seats
        self._paused_job = -1
        self._ferry: NodeFerry | None = None
        self._worker: Any = None
        self._reclaimed = False
        nodes = [seat.node_id for seat in seats]
        self._seat, self._first = seats[ranks.rank], nodes.index(nodes[ranks.rank]) == ranks.rank
        if self._first:
            _keep_running(self._watch_for_notice)
        _keep_running(self._listen_for_pauses)
        _keep_running(partial(self._beat, threading.get_ident()))

    def run(self) -> None:
        from trainers.collective_benchmark import transports

        used = transports(self._ranks)
        if self._ranks.rank == 0:
            self._outbox.put(Seated(self._seats, used))
        for number in itertools.count():
            if (assignment := ray.get(self._exchange.job.remote(number))) is None:
                return
            outcome = self._work(assignment, number)
            if self._ranks.rank == 0:
                self._outbox.put(outcome)

    def _work(self, assignment: Assignment, number: int) -> Outcome:
        ranks, job, post = self._ranks, assignment.job, self._outbox.put
        if isinstance(job, CollectiveJob):
            from trainers.collective_benchmark import measure_links

            return measure_links(job, ranks, post)
        if self._worker is None:
            from trainers.worker import Worker

            gc.freeze()  # Each job collects garbage, and need not look through the libraries.
            gauges = Gauges(ranks.rank, str(next(iter(ray.get_gpu_ids()), "none")))
            self._worker = Worker(ranks, gauges.publish)

        def pause_asked() -> bool:
            return self._reclaimed or self._paused_job == number

        run = partial(self._worker.run, report=post, pause_asked=pause_asked)
        if assignment.route is None:
            return run(job)
        ferry = self._ferry = NodeFerry(
            job, assignment.route, self._seat.node_id, self._first, post
        )
        job = ferry.fetch()
        ranks.wait_for_all()
        outcome: Outcome = run(job, on_saved=ferry.send)
        ferry.finish()
        self._outbox.flush()
        ranks.wait_for_all()  # The outcome must follow every node's last upload.
        return outcome

    def _listen_for_pauses(self) -> None:
        while True:
            self._paused_job = ray.get(self._exchange.next_pause.remote(self._paused_job))

    def _watch_for_notice(self) -> None:
        """The rank pauses the job by itself: a notice may be too short to wait for the driver."""
        try:
            cloud = spot.cloud_of_node(self._seat.host)
        except ValueError as error:
            self._outbox.put(Unwatched(spot.unwatched(str(error))))
            return
        if cloud:
            spot.wait_for_notice(cloud, lambda text: self._outbox.put(Unwatched(text)))
            # The driver must know why the job has paused before it hears that it has.
            notice = Reclaimed(self._seat.node_id, self._seat.hardware["host"])
            ray.get(self._exchange.post.remote([notice]))
            self._reclaimed = True

    def _beat(self, thread: int) -> None:
        while True:
            excused = bool(self._ferry and self._ferry.transferring)
            downloading = self._worker.downloading if self._worker else None
            pulse = take_pulse(thread, excused=excused, downloading=downloading)
            ray.get(self._exchange.beat.remote(self._ranks.rank, pulse))
            time.sleep(PULSE_SECONDS)


def serve(config: dict[str, Any]) -> None:
    exchange = config["exchange"]
    outbox = Outbox(exchange, ray.train.get_context().get_world_rank())
    try:
        Server(exchange, outbox, *take_seat(exchange, config["shape"])).run()
    except Exception as error:
        outbox.put(error)
        # Leaving would break the others' collectives, and their errors would hide this one.
        threading.Event().wait()


def _keep_running(work: Callable[[], None]) -> None:
    """A worker that has lost touch must not train on unheard. Once it is gone, the driver replaces it."""

    def work_or_die() -> None:
        try:
            work()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=work_or_die, daemon=True).start()


def _failure(rank: int, error: Exception) -> Failure:
    explained = isinstance(error, WorkerError | StoreDown | StoreRefused)
    message = str(error) if explained else f"{type(error).__name__}: {first_line(error)}"
    details = "".join(traceback.format_exception(error))
    doing = error.doing if isinstance(error, OutOfMemory) else None
    return Failure(rank, message, details, is_machine_fault(error), doing)
