"""What workflows ask of a pool. `Pool` answers with Ray; tests and benchmarks bring their own."""

from pathlib import Path
from typing import Any, Protocol, Self

from orchestrator.config.schema import Config
from orchestrator.models.model import Model
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.layout import Layout
from orchestrator.runs.mirror import Mirror
from trainers.events import Outcome, Report
from trainers.job import Job


class WorkerPool(Protocol):
    moving: str | None
    """Why the last job was paused for other workers to go on with it."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def survey(self) -> Hardware | None:
        """The cluster's GPUs, as far as they are known without holding one."""

    def check(self, layout: Layout) -> None:
        """Refuses a layout that the cluster can never supply."""

    def start(self, layout: Layout, *larger: Layout) -> None:
        """Returns once workers are in place: for the largest of these that the cluster has now."""

    @property
    def workers(self) -> list[dict[str, Any]]:
        """Each rank's node and device, as the record keeps them."""

    @property
    def hardware(self) -> Hardware:
        """Of the workers that are in place."""

    def run(
        self,
        job: Job,
        report: Report,
        from_checkpoint: Path | None = None,
        until_step: int | None = None,
    ) -> Outcome: ...

    def pause(self) -> None:
        """From any thread: this training job, and any later one, saves after its step and ends."""

    def release(self) -> None:
        """Gives the workers' nodes back. The next `start` finds new ones."""


class NewPool(Protocol):
    def __call__(
        self, config: Config, model: Model, *, mirror: Mirror | None = None
    ) -> WorkerPool: ...
