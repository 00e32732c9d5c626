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
        self._jobs = [asyncio.Queue[Assignment | None]() for _ in range(shape.workers)]
        self._pauses = [asyncio.Queue[int]() for _ in range(shape.workers)]
        self._events = asyncio.Queue[Any]()
        self._met = asyncio.Event()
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
        self._workers.append(worker)
        if len(self._workers) == (ranks := self._shape.workers):
            self._workers.sort(key=lambda other: other.rank)
            self._watchdog = Watchdog(ranks, self._shape.hang_seconds, time.monotonic())
            self._watching = asyncio.create_task(self._watch_for_hangs(self._watchdog))
            self._met.set()
        await self._met.wait()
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
            self._watchdog.moved = time.monotonic()
        for jobs in self._jobs:
            jobs.put_nowait(job)

    async def next_job(self, rank: int) -> Assignment | None:
        return await self._jobs[rank].get()

    async def pause(self, number: int) -> None:
        for pauses in self._pauses:
            pauses.put_nowait(number)

    async def next_pause(self, rank: int) -> int:
        """The number of the next job that is asked to pause."""
        return await self._pauses[rank].get()

    async def post(self, events: list[Any]) -> None:
        for event in events:
            if self._watchdog and self._watchdog.moved is not None:
                self._watchdog.loading &= not isinstance(event, Loaded | Ready)
                self._watchdog.moved = None if isinstance(event, Outcome) else time.monotonic()
            self._events.put_nowait(event)

    async def take(self, seconds: float) -> list[Any]:
        """All that has been posted. It waits so long for the first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                first = await self._events.get()
                return [first, *(self._events.get_nowait() for _ in range(self._events.qsize()))]
        return []
