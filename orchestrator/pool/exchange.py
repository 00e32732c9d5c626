"""The actor between the driver and one Ray Train worker group: jobs go down, events come up.

`ray.train.report` would hold training to one call in two seconds, so events come this way. The
actor belongs to the driver, and the group ends when it does.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from orchestrator.pool.heartbeat import HEARTBEAT_SECONDS, Heartbeat, Watchdog
from orchestrator.pool.messages import Arrived, Assignment, Failure, GroupShape, WorkerInfo
from trainers.events import Loaded, Outcome, Ready
from trainers.job import CollectiveJob

MOST_NAMED = 8


class Exchange:
    def __init__(self, shape: GroupShape, env: dict[str, str]) -> None:
        self._shape, self._env = shape, env
        self._arrivals = 0
        self._workers: list[WorkerInfo] = []
        self._jobs: list[Assignment | None] = []
        self._paused_job = -1
        self._events: list[Any] = []
        self._changed = asyncio.Condition()
        self._watchdog: Watchdog | None = None

    async def until_killed(self) -> None:
        """Never returns. The call fails when the driver has ended this actor, or has died."""
        await asyncio.Event().wait()

    async def arrive(self) -> dict[str, str]:
        """Gives the environment, because Ray shows a run's config and runtime_env in its dashboard."""
        self._arrivals += 1
        if self._arrivals == self._shape.workers:
            await self.post([Arrived()])
        return self._env

    async def meet(self, worker: WorkerInfo) -> list[WorkerInfo]:
        async with self._changed:
            self._workers.append(worker)
            if len(self._workers) == self._shape.workers:
                self._workers.sort(key=lambda other: other.rank)
                self._watchdog = Watchdog(
                    len(self._workers), self._shape.hang_seconds, time.monotonic()
                )
                self._watching = asyncio.create_task(self._watch_for_hangs(self._watchdog))
                self._changed.notify_all()
            await self._changed.wait_for(lambda: len(self._workers) == self._shape.workers)
        return self._workers

    async def heartbeat(self, rank: int, beat: Heartbeat) -> None:
        assert self._watchdog is not None
        self._watchdog.hear(rank, beat, time.monotonic())

    async def _watch_for_hangs(self, watchdog: Watchdog) -> None:
        """Here, and not in the driver, which may itself be kept waiting by a disk."""
        while (verdict := watchdog.verdict(time.monotonic())) is None:
            await asyncio.sleep(HEARTBEAT_SECONDS)
        ranks, state = verdict
        named = ", ".join(f"{r} on {self._workers[r].hardware['host']}" for r in ranks[:MOST_NAMED])
        seconds = watchdog.patience if state == "has hung" else self._shape.hang_seconds
        message = f"Rank {named} {state} for {seconds:g} s (parallel.hang_minutes)."
        await self.post([Failure(None, message, watchdog.stacks(), transient=True)])

    async def submit(self, job: Assignment | None) -> None:
        """None sends the workers home."""
        if self._watchdog and job:
            self._watchdog.loading = not isinstance(job.job, CollectiveJob)
            self._watchdog.expect_movement(time.monotonic())
        async with self._changed:
            self._jobs.append(job)
            self._changed.notify_all()

    async def job(self, number: int) -> Assignment | None:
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
        for event in events:
            if self._watchdog and self._watchdog.expects_movement:
                self._watchdog.loading &= not isinstance(event, Loaded | Ready)
                self._watchdog.expect_movement(
                    None if isinstance(event, Outcome) else time.monotonic()
                )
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
