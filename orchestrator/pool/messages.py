"""What passes between the driver and a worker group, besides the trainers' own events."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.events import Activity, Event
from trainers.job import CollectiveJob, Job


@dataclass(frozen=True)
class GroupShape:
    nodes: list[str]
    """One for each worker."""
    block: int
    """Neighbouring ranks that must share a node."""
    resources: dict[str, float]
    """For each worker."""
    threads: int | None = None
    """For each worker. By default, the node's cores are shared out among this group."""
    hang_seconds: float = 300

    @property
    def workers(self) -> int:
        return len(self.nodes)


@dataclass(frozen=True)
class Route:
    """What the driver has in `path`, the workers find at `uri`."""

    path: Path
    uri: str
    patience: float


@dataclass(frozen=True)
class Assignment:
    job: Job | CollectiveJob
    route: Route | None = None


@dataclass(frozen=True)
class WorkerInfo:
    """Where one worker landed, and how the others reach it."""

    rank: int
    node_id: str
    host: str
    port: int | None
    store_file: str
    """In place of the port, for workers on one machine."""
    placement_group: Any
    hardware: dict[str, Any]


@dataclass(frozen=True)
class Arrived:
    """Every worker is on its node, and has yet to import torch and to reach the others."""


@dataclass(frozen=True)
class Joined:
    """The workers have reached each other, and can take jobs."""

    workers: list[WorkerInfo]
    transports: list[str]


@dataclass(frozen=True)
class Uploaded(Event):
    """One node's part of a checkpoint."""

    step: int
    sizes: dict[str, int]


@dataclass(frozen=True)
class SpotNotice:
    """The cloud has given notice that it will take this node back."""

    node_id: str
    host: str


@dataclass(frozen=True)
class Unwatched:
    """A cloud node cannot read its spot notices."""

    warning: str


@dataclass(frozen=True)
class Failure:
    rank: int | None
    message: str
    details: str
    transient: bool = False
    """The machine's fault, and not the job's."""
    out_of_memory: Activity | None = None
    """What the rank was doing, if that is how it failed."""


@dataclass(frozen=True)
class GroupEnded:
    error: str | None
