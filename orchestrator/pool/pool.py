"""The one primitive that runs everything: `Pool.run(job, report, from_checkpoint, until_step)`."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from orchestrator.config.schema import Config
from orchestrator.errors import RunFailed
from orchestrator.model import Model
from orchestrator.planning.cluster_file import hardware_of
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.layout import Layout
from orchestrator.pool.cluster import connected
from orchestrator.pool.exchange import GroupShape
from orchestrator.terminal import Terminal
from trainers.events import Outcome, Report
from trainers.job import Job, TrainJob

# Long enough for cold imports from a network disk. After it, another job has probably taken the
# nodes between our finding them and Ray Train's asking for them.
SEATING_SECONDS = 180


class Pool:
    """Ray starts when it is first needed. Workers, and the base that they hold, stay for the next job."""

    def __init__(
        self, config: Config, model: Model, scratch: Path, terminal: Terminal, groups: int = 1
    ) -> None:
        """`groups` is how many pools will share the cluster's CPUs."""
        self._config, self._model, self._scratch, self._terminal = config, model, scratch, terminal
        self._groups = groups
        self._pausing = False
        self._exits = ExitStack()
        self._private: bool | None = None
        self._group: Any = None
        self._layout: Layout | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._exits:
            if not self._private:
                self._stop_group()

    def survey(self) -> Hardware | None:
        """The cluster's GPUs, as far as they are known without holding one."""
        from orchestrator.pool.placement import selected_labels

        inventory = self._inventory().selected(selected_labels(self._config.parallel))
        if self._config.parallel.device == "cpu":
            return None
        return hardware_of(inventory.addable) or hardware_of(inventory.live)

    @property
    def seats(self) -> list[dict[str, Any]]:
        group = self._group.seats[0].placement_group.id.hex()[:8]
        return [
            {"rank": seat.rank, "node": seat.node_id, "group": group, **seat.hardware}
            for seat in self._group.seats
        ]

    @property
    def hardware(self) -> Hardware:
        """Of the workers that are in place."""
        seats = self.seats
        sharers = Counter(seat["host"] for seat in seats)
        memory = min(
            seat["memory_gib"] / (1 if seat["gpu"] else sharers[seat["host"]]) for seat in seats
        )
        per_node = max(Counter(seat["node"] for seat in seats).values())
        return Hardware(memory, per_node, on_gpu=seats[0]["gpu"])

    def cpu_nodes(self, layout: Layout) -> int:
        """How many nodes could train this layout on their CPUs; 0 if it will take GPUs."""
        from orchestrator.pool.placement import make_request

        request = make_request(layout, self._config.parallel, inventory := self._inventory())
        nodes = [
            node for node in inventory.selected(request.labels).live if node.resources.get("CPU")
        ]
        return max(1, len(nodes)) if request.resource == "CPU" else 0

    def check(self, layout: Layout) -> None:
        """Refuses a layout that the cluster can never supply."""
        from orchestrator.pool.placement import make_request

        make_request(layout, self._config.parallel, self._inventory())

    @property
    def ready(self) -> bool:
        """Whether workers are in place and can take another job."""
        return self._layout is not None

    def pause(self) -> None:
        """From any thread: this training job, and any later one, saves after its step and ends."""
        self._pausing = True

    def start(self, layout: Layout, wanted: Callable[[], int] = lambda: 1) -> None:
        """Returns once workers are in place for this layout."""
        if layout == self._layout:
            return
        from orchestrator.pool.group import WorkerGroup
        from orchestrator.pool.placement import Unwanted, find_nodes, make_request

        parallel = self._config.parallel
        self._stop_group()
        request = make_request(layout, parallel, self._inventory(), self._groups)
        shared_cpus = request.resource == "CPU" and self._groups > 1
        threads = max(1, int(request.amount)) if shared_cpus else None
        if self._private:
            self._model.download_weights(self._terminal)
        deadline = time.monotonic() + 60 * parallel.wait_minutes
        while self._layout is None:
            nodes = find_nodes(request, deadline, self._terminal, wanted)
            shape = GroupShape(
                nodes,
                request.block,
                {request.resource: request.amount},
                str(self._scratch / "ray"),
                threads,
            )
            self._group = WorkerGroup(shape, self._config.env)
            if any(
                self._group.wait_until_seated(1) or not wanted() for _ in range(SEATING_SECONDS)
            ):
                if not self._group.seats:
                    raise Unwanted
                self._layout = layout
                break
            self._stop_group()
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"Ray Train did not start {request.describe()} within parallel.wait_minutes."
                )
            self._terminal.say("The workers did not start; looking for nodes again.")
        if request.resource == "GPU" and not all(seat["gpu"] for seat in self.seats):
            self._terminal.warn(
                "Ray gave the workers GPUs that torch cannot use, so they train on CPU."
            )

    def run(
        self,
        job: Job,
        report: Report,
        from_checkpoint: Path | None = None,
        until_step: int | None = None,
    ) -> Outcome:
        if isinstance(job, TrainJob):
            job = replace(job, from_checkpoint=from_checkpoint, until_step=until_step)
        layout, self._layout = self._layout, None  # After a failure the ranks are out of step.
        outcome: Outcome = self._group.run(job, report, lambda: self._pausing)
        if not job.engine.megatron:  # Its workers can run nothing else.
            self._layout = layout
        return outcome

    def _inventory(self) -> Any:
        if self._private is None:
            self._private = self._exits.enter_context(connected(verbose=self._terminal.verbose))
        from orchestrator.pool.inventory import take_inventory

        return take_inventory()

    def _stop_group(self) -> None:
        if self._group is not None:
            self._group.stop()
        self._group = self._layout = None
