"""The actor between the driver and one Ray Train worker group: jobs go down, events come up.

`ray.train.report` would hold training to one call in two seconds, so events come this way. The
actor also owns the group's controller, so the group ends when the actor or the driver does.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainers.job import Job


@dataclass(frozen=True)
class GroupShape:
    nodes: list[str]
    """One for each worker."""
    block: int
    """Neighbouring ranks that must share a node."""
    resources: dict[str, float]
    """For each worker."""
    storage: str
    threads: int | None = None
    """For each worker. By default, the node's cores are shared out among this group."""

    @property
    def workers(self) -> int:
        return len(self.nodes)


@dataclass(frozen=True)
class Seat:
    """Where one worker landed."""

    rank: int
    node_id: str
    host: str
    port: int | None
    placement_group: Any
    hardware: dict[str, Any]


@dataclass(frozen=True)
class Seated:
    seats: list[Seat]


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    traceback: str


@dataclass(frozen=True)
class GroupEnded:
    error: str | None


class Exchange:
    def __init__(self, shape: GroupShape, env: dict[str, str]) -> None:
        self._shape, self._env = shape, env
        self._seats: list[Seat] = []
        self._jobs: list[Job | None] = []
        self._paused_job = -1
        self._events: list[Any] = []
        self._changed = asyncio.Condition()

    async def host(self, myself: Any) -> None:
        """Runs the group until it ends."""
        try:
            await asyncio.to_thread(self._fit, myself)
        except Exception as error:
            await self.post([GroupEnded(str(error))])
        else:
            await self.post([GroupEnded(None)])

    def _fit(self, myself: Any) -> None:
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        from ray.train import RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        from orchestrator.pool.serving import SharedGpus, serve

        shape = self._shape
        DataParallelTrainer(
            serve,
            train_loop_config={"exchange": myself, "shape": shape},
            backend_config=SharedGpus(),
            scaling_config=ScalingConfig(
                num_workers=shape.workers,
                use_gpu="GPU" in shape.resources,
                resources_per_worker=shape.resources,
                label_selector=[{"ray.io/node-id": node} for node in shape.nodes],
            ),
            run_config=RunConfig(storage_path=shape.storage),
        ).fit()

    async def environment(self) -> dict[str, str]:
        """Handed over here because Ray shows a run's config and runtime_env in its dashboard."""
        return self._env

    async def meet(self, seat: Seat) -> list[Seat]:
        async with self._changed:
            self._seats.append(seat)
            if len(self._seats) == self._shape.workers:
                self._seats.sort(key=lambda other: other.rank)
                self._events.append(Seated(self._seats))
                self._changed.notify_all()
            await self._changed.wait_for(lambda: len(self._seats) == self._shape.workers)
        return self._seats

    async def submit(self, job: Job | None) -> None:
        """None sends the workers home."""
        async with self._changed:
            self._jobs.append(job)
            self._changed.notify_all()

    async def job(self, number: int) -> Job | None:
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._jobs) > number)
        return self._jobs[number]

    async def pause(self, number: int) -> None:
        async with self._changed:
            self._paused_job = number
            self._changed.notify_all()

    async def next_pause(self, after: int) -> int:
        """The number of the next job that is asked to pause."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._paused_job > after)
        return self._paused_job

    async def post(self, events: list[Any]) -> None:
        async with self._changed:
            self._events += events
            self._changed.notify_all()

    async def take(self, seconds: float) -> list[Any]:
        async with self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait_for(lambda: self._events)
            events, self._events = self._events, []
        return events
