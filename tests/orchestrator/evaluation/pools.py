"""Gloo pools that note their answering jobs, and can claim other hardware or run out of memory."""

from dataclasses import dataclass, field, replace

from orchestrator.planning.hardware import Hardware
from orchestrator.pool.failures import WorkerOutOfMemory
from tests.support.gloo import GlooPool
from trainers.events import Answered
from trainers.job import AnswerJob


@dataclass
class WatchedPools:
    """It is passed as `new_pool`."""

    hardware: Hardware | None = None
    fails: object = lambda job: None
    """Gives the activity in which that job runs out of memory, if any."""
    most_tokens: int | None = None
    jobs: list = field(default_factory=list)

    def __call__(self, *arguments, **options):
        pool = _Pool(*arguments, **options)
        pool.watch, pool.hardware = self, self.hardware or pool.hardware
        return pool


class _Pool(GlooPool):
    def run(self, job, report, *others, **options):
        if not isinstance(job, AnswerJob):
            return super().run(job, report, *others, **options)
        self.watch.jobs.append(job)
        job = replace(job, max_new_tokens=self.watch.most_tokens or job.max_new_tokens)
        if (doing := self.watch.fails(job)) is None:
            return super().run(job, report)
        if doing == "answering":
            super().run(job, (events := []).append)
            first = next(event for event in events if isinstance(event, Answered))
            report(Answered(first.answers[:1]))
        raise WorkerOutOfMemory("Out of memory.", doing=doing)
