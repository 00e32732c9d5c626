"""The one primitive that runs everything: `Pool.run(job, report, from_checkpoint, until_step)`."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, RunFailed
from orchestrator.models.model import Model
from orchestrator.planning.cluster_file import hardware_of
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.layout import Layout
from orchestrator.pool.checkpoint_transfer import DriverTransfer
from orchestrator.pool.cluster import connected
from orchestrator.pool.elastic import Growth, size_available
from orchestrator.pool.group import WorkerGroup
from orchestrator.pool.inventory import Inventory, free_gpus, live_nodes, take_inventory
from orchestrator.pool.messages import Assignment, GroupShape, Uploaded
from orchestrator.pool.placement import (
    Request,
    Unwanted,
    Wanted,
    find_nodes,
    make_request,
    selected_labels,
)
from orchestrator.pool.protocol import NewPool
from orchestrator.runs.mirror import Mirror
from trainers.distributed import transport
from trainers.events import Outcome, Report
from trainers.job import Job, TrainJob

FINDING_SECONDS = 5
DRAINED = "a node is being drained"


class Pool:
    """Ray starts when it is first needed. Workers, and the base that they hold, stay for the next job."""

    def __init__(
        self, config: Config, model: Model, groups: int = 1, mirror: Mirror | None = None
    ) -> None:
        """`groups` is how many pools will share the cluster's CPUs."""
        self._config, self._model = config, model
        self._groups, self._mirror = groups, mirror
        self._warn = events.bound(events.warn)
        self._exits = ExitStack()
        self._private: bool | None = None
        self._group: WorkerGroup | None = None
        self._ending: list[WorkerGroup] = []
        self._layout: Layout | None = None
        self._choices: Sequence[Layout] = ()
        self._pausing = False
        self._requests: dict[tuple[Any, ...], Request] = {}
        self.moving: str | None = None
        """Why the last job was paused for other workers to go on with it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._exits:
            if not self._private:
                self.release()
                while self._ending:
                    self._ending.pop().has_ended()

    def sibling(self, config: Config, model: Model, groups: int) -> "Pool":
        """Another pool for the same command."""
        other = Pool(config, model, groups, self._mirror)
        # It may work muted, and what befalls a node is news.
        other._requests, other._warn = self._requests, self._warn
        return other

    def survey(self) -> Hardware | None:
        """The cluster's GPUs, as far as they are known without holding one."""
        inventory = self._inventory().selected(selected_labels(self._config.parallel))
        if self._config.parallel.device == "cpu":
            return None
        return hardware_of(inventory.addable) or hardware_of(inventory.live)

    def check(self, layout: Layout) -> None:
        """Refuses a layout that the cluster can never supply."""
        self._request(layout)

    def cpu_nodes(self, layout: Layout) -> int:
        """How many nodes could train this layout on their CPUs; 0 if it will take GPUs."""
        request, inventory = self._request(layout), self._inventory()
        nodes = [n for n in inventory.selected(request.labels).live if n.resources.get("CPU")]
        return max(1, len(nodes)) if request.resource == "CPU" else 0

    def free_groups(self, layout: Layout) -> int:
        """How many more groups of this layout the nodes that are up could take now."""
        request, free = self._request(layout), free_gpus()
        if request.resource == "CPU":
            return self._groups
        blocks = (free.get(n["NodeID"], 0) // request.block for n in live_nodes(request.labels))
        return sum(blocks) * request.block // request.workers

    @property
    def ready(self) -> bool:
        """Whether workers are in place and can take another job."""
        return self._layout is not None and self._group is not None and self._group.is_healthy()

    @property
    def workers(self) -> list[dict[str, Any]]:
        assert self._group is not None
        shared = {
            "group": self._group.workers[0].placement_group.id.hex()[:8],
            "transports": self._group.transports,
        }
        return [
            {"rank": w.rank, "node": w.node_id, **shared, **w.hardware} for w in self._group.workers
        ]

    @property
    def hardware(self) -> Hardware:
        """Of the workers that are in place."""
        workers = self.workers
        sharers = Counter(w["host"] for w in workers)
        memory = min(w["memory_gib"] / (1 if w["gpu"] else sharers[w["host"]]) for w in workers)
        per_node = max(Counter(w["node"] for w in workers).values())
        return Hardware(memory, per_node, on_gpu=workers[0]["gpu"])

    def pause(self) -> None:
        """From any thread: this training job, and any later one, saves after its step and ends."""
        self._pausing = True

    def start(self, layout: Layout, *larger: Layout, wanted: Wanted = lambda: 1) -> None:
        """Returns once workers are in place: for the largest of these that the cluster has now."""
        if self._layout == layout or (self._layout and layout in self._choices[:1]):
            self._choices = (layout, *larger) if larger else self._choices
            return
        self.release()
        self._began, self._choices = time.monotonic(), (layout, *larger)
        parallel = self._config.parallel
        self._least = self._request(layout)
        if self._private:
            self._model.download_weights()
        deadline = time.monotonic() + 60 * parallel.wait_minutes
        while not self._start_group(nodes := self._find_nodes(deadline, wanted), wanted):
            self.release()
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"Ray Train did not start {self._least.describe()} within parallel.wait_minutes. "
                    "If the nodes take minutes to import torch, raise parallel.hang_minutes."
                )
            events.say("The workers did not start; looking for nodes again.")
        self._check_workers()
        self._layout = next(choice for choice in self._choices if choice.world == len(nodes))

    def run(
        self,
        job: Job,
        report: Report,
        from_checkpoint: Path | None = None,
        until_step: int | None = None,
    ) -> Outcome:
        group, layout, growth = self._group, self._layout, None
        assert group is not None and layout is not None
        self._layout = self.moving = None  # After a failure the ranks are out of step.
        if isinstance(job, TrainJob):
            job = replace(job, from_checkpoint=from_checkpoint, until_step=until_step)
        nodes = len({w.node_id for w in group.workers})
        transfer = DriverTransfer(job, self._mirror, nodes) if self._mirror else None
        if isinstance(job, TrainJob) and layout != self._choices[-1]:
            held = replace(self._least, workers=layout.world)
            growth = Growth(held, self._sizes, job.steps, self._began)

        def receive(event: Any) -> None:
            if growth:
                growth.note(event)
            if not (transfer and isinstance(event, Uploaded)):
                report(event)
            elif saved := transfer.receive(event):
                report(saved)

        def pause_due() -> bool:
            if group.draining:
                self.moving = DRAINED
            elif growth and growth.due():
                self.moving = "more nodes have joined"
            return self._pausing or self.moving is not None

        try:
            outcome = group.run(
                Assignment(job, transfer.route if transfer else None), receive, pause_due
            )
        finally:
            if growth:
                growth.release()
        if group.draining:  # A rank that reads a spot notice pauses the job by itself.
            self.moving = DRAINED
        elif outcome.ending != "paused":
            self.moving = None
        if not (self.moving or job.engine.megatron):  # Megatron's workers can run nothing else.
            self._layout = layout
        return outcome

    def _request(self, layout: Layout) -> Request:
        """Worked out once. Nodes that are lost later are waited for, and never replaced by CPUs."""
        self._connect()
        parallel = self._config.parallel
        if (key := (layout, repr(parallel), self._groups)) not in self._requests:
            self._requests[key] = make_request(layout, parallel, take_inventory(), self._groups)
        return self._requests[key]

    @property
    def _sizes(self) -> list[int]:
        return [choice.world for choice in self._choices]

    def _find_nodes(self, deadline: float, wanted: Wanted) -> list[str]:
        least = self._least
        while (
            len(self._choices) > 1 and (size := size_available(least, self._sizes)) > least.workers
        ):
            with suppress(RunFailed):  # One of the nodes has gone since they were counted.
                soon = time.monotonic() + FINDING_SECONDS
                return find_nodes(replace(least, workers=size), soon, wanted)
        return find_nodes(least, deadline, wanted)

    def _start_group(self, nodes: list[str], wanted: Wanted) -> bool:
        config, request = self._config, self._least
        shared_cpus = request.resource == "CPU" and self._groups > 1
        shape = GroupShape(
            nodes,
            request.block,
            {request.resource: request.amount},
            max(1, int(request.amount)) if shared_cpus else None,
            60 * config.parallel.hang_minutes,
        )
        self._group = WorkerGroup(
            shape, transport.SETTINGS[config.network] | config.env, self._warn
        )
        while not self._group.has_joined():
            if not wanted():
                raise Unwanted
            if self._group.overdue:
                return False
        return True

    def _check_workers(self) -> None:
        workers = self.workers
        if self._least.resource == "GPU" and not all(w["gpu"] for w in workers):
            hosts = ", ".join(dict.fromkeys(w["host"] for w in workers if not w["gpu"]))
            lack = f"Ray gave the workers GPUs that torch cannot use, on {hosts}"
            if self._config.parallel.device == "gpu" or any(w["gpu"] for w in workers):
                raise InputError(
                    f"{lack}. Mend the driver or torch there, or set parallel.device=cpu."
                )
            events.warn(f"{lack}, so they train on CPU, which is slower.")
        wants_rdma = self._config.network == "rdma" and len({w["node"] for w in workers}) > 1
        if wants_rdma and (no_rdma := transport.lack_of_rdma(workers[0]["transports"])):
            events.warn(no_rdma)

    def _connect(self) -> None:
        if self._private is None:
            self._private = self._exits.enter_context(connected(verbose=events.verbose.get()))

    def _inventory(self) -> Inventory:
        self._connect()
        return take_inventory()

    def release(self) -> None:
        """Gives the workers' nodes back. The next `start` finds new ones."""
        if self._group is not None:
            self._group.release()
            self._ending.append(self._group)
        self._group = self._layout = None


if TYPE_CHECKING:
    _fits_the_protocol: NewPool = Pool
