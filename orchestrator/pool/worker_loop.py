"""What each Ray Train worker runs: it joins the process group, then takes jobs until sent home."""

import gc
import itertools
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import ray.train

from orchestrator.errors import first_line
from orchestrator.pool import spot
from orchestrator.pool.checkpoint_transfer import NodeTransfer
from orchestrator.pool.gauges import Gauges
from orchestrator.pool.heartbeat import HEARTBEAT_SECONDS, take_heartbeat
from orchestrator.pool.messages import (
    Assignment,
    Failure,
    Joined,
    SpotNotice,
    Unwatched,
    WorkerInfo,
)
from orchestrator.pool.rendezvous import join_group
from trainers.events import Outcome, OutOfMemory, WorkerError
from trainers.faults import is_machine_fault
from trainers.job import CollectiveJob, SharedJob, members_of
from trainers.storage.stores import StoreDown, StoreRefused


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


class WorkerLoop:
    def __init__(
        self, exchange: Any, outbox: Outbox, ranks: Any, everyone: list[WorkerInfo]
    ) -> None:
        self._exchange, self._outbox = exchange, outbox
        self._ranks, self._everyone = ranks, everyone
        self._paused_job = -1
        self._transfers: list[NodeTransfer] = []
        self._worker: Any = None
        self._reclaimed = False
        nodes = [worker.node_id for worker in everyone]
        self._info, self._first = everyone[ranks.rank], nodes.index(nodes[ranks.rank]) == ranks.rank
        if self._first:
            _keep_running(self._watch_for_notice)
        _keep_running(self._listen_for_pauses)
        _keep_running(partial(self._send_heartbeats, threading.get_ident()))

    def run(self) -> None:
        from trainers.collective_benchmark import transports

        used = transports(self._ranks)
        if self._ranks.rank == 0:
            self._outbox.put(Joined(self._everyone, used))
        for number in itertools.count():
            if (assignment := ray.get(self._exchange.next_job.remote(self._ranks.rank))) is None:
                return
            outcome = self._work(assignment, number)
            if self._ranks.rank == 0:
                self._outbox.put(outcome)

    def _work(self, assignment: Assignment, number: int) -> Outcome:
        ranks, job, post = self._ranks, assignment.job, self._outbox.put
        if isinstance(job, CollectiveJob):
            from trainers.collective_benchmark import measure_collectives

            return measure_collectives(job, ranks, post)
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
        route, node = assignment.route, self._info.node_id
        transfers = [NodeTransfer(own, route, node, self._first, post) for own in members_of(job)]
        self._transfers = transfers
        fetched = tuple(transfer.fetch() for transfer in transfers)
        ranks.wait_for_all()
        outcome: Outcome = run(
            SharedJob(fetched) if isinstance(job, SharedJob) else fetched[0],
            on_saved=lambda saved: transfers[saved.member or 0].send(saved),
        )
        for transfer in transfers:
            transfer.finish()
        self._outbox.flush()
        ranks.wait_for_all()  # The outcome must follow every node's last upload.
        return outcome

    def _listen_for_pauses(self) -> None:
        while True:
            self._paused_job = ray.get(self._exchange.next_pause.remote(self._ranks.rank))

    def _watch_for_notice(self) -> None:
        """The rank pauses the job by itself: a notice may be too short to wait for the driver."""
        try:
            cloud = spot.cloud_of_node(self._info.host)
        except ValueError as error:
            self._outbox.put(Unwatched(spot.unwatched(str(error))))
            return
        if cloud:
            spot.wait_for_notice(cloud, lambda text: self._outbox.put(Unwatched(text)))
            # The driver must know why the job has paused before it hears that it has.
            notice = SpotNotice(self._info.node_id, self._info.hardware["host"])
            ray.get(self._exchange.post.remote([notice]))
            self._reclaimed = True

    def _send_heartbeats(self, thread: int) -> None:
        while True:
            excused = any(transfer.transferring for transfer in self._transfers)
            downloading = self._worker.downloading if self._worker else None
            beat = take_heartbeat(thread, excused=excused, downloading=downloading)
            ray.get(self._exchange.heartbeat.remote(self._ranks.rank, beat))
            time.sleep(HEARTBEAT_SECONDS)


def run_worker(config: dict[str, Any]) -> None:
    exchange = config["exchange"]
    _keep_running(lambda: ray.get(exchange.until_killed.remote()))
    outbox = Outbox(exchange, ray.train.get_context().get_world_rank())
    try:
        WorkerLoop(exchange, outbox, *join_group(exchange, config["shape"])).run()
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
