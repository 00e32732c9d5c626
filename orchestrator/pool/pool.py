"""The one primitive that runs everything: `Pool.run(job, report, from_checkpoint, until_step)`."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.model import Model
from orchestrator.pool.cluster import connected
from orchestrator.pool.exchange import GroupShape
from orchestrator.terminal import Terminal
from trainers.events import Outcome, Report
from trainers.job import Job, TrainJob

WAITING_NOTICE_SECONDS = 60


class Pool:
    """Ray starts with the first job. The workers, and the base that they hold, stay for the next."""

    def __init__(self, config: Config, model: Model, scratch: Path, terminal: Terminal) -> None:
        self._config, self._model, self._scratch, self._terminal = config, model, scratch, terminal
        self._exits = ExitStack()
        self._private: bool | None = None
        self._group: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            if self._group is not None and not self._private:
                self._group.stop()

    @property
    def hardware(self) -> list[dict[str, Any]]:
        return [{"rank": seat.rank, **seat.hardware} for seat in self._group.seats]

    def run(
        self,
        job: Job,
        report: Report,
        from_checkpoint: Path | None = None,
        until_step: int | None = None,
    ) -> Outcome:
        if isinstance(job, TrainJob):
            job = replace(job, from_checkpoint=from_checkpoint, until_step=until_step)
        self.start()
        outcome: Outcome = self._group.run(job, report)
        return outcome

    def start(self) -> None:
        """Returns once the workers are in place."""
        if self._group is not None:
            return
        from orchestrator.pool.group import WorkerGroup

        if self._private is None:
            self._private = self._exits.enter_context(connected(verbose=self._terminal.verbose))
        shape = self._shape()
        if self._private:
            self._model.download_weights(self._terminal)
        self._group = WorkerGroup(shape, self._config.env)
        while not self._group.wait_until_seated(WAITING_NOTICE_SECONDS):
            self._terminal.say(
                f"Waiting for {shape.workers} workers with {shape.resources} each ..."
            )
        if "GPU" in shape.resources and not all(worker["gpu"] for worker in self.hardware):
            self._terminal.warn(
                "Ray gave the workers GPUs that torch cannot use, so they train on CPU."
            )

    def _shape(self) -> GroupShape:
        import ray

        parallel, total = self._config.parallel, ray.cluster_resources()
        gpus = int(total.get("GPU", 0))
        if parallel.device == "gpu" or (parallel.device == "auto" and gpus):
            if self._private and gpus < parallel.workers:
                raise InputError(
                    f"parallel.workers is {parallel.workers}, and this machine has {gpus} GPUs. "
                    "Lower it, join a cluster through RAY_ADDRESS, or set parallel.device=cpu."
                )
            resources = {"GPU": 1.0}
        else:
            # A share of a core each, in a size that packs into every node without a remainder.
            per_core = math.ceil(parallel.workers / max(1, total.get("CPU", 1)))
            resources = {"CPU": math.floor(1000 / per_core) / 1000}
        return GroupShape(parallel.workers, resources, str(self._scratch / "ray"))
