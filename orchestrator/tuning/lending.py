"""Lends one of the driver's worker groups to a trial's process: both ends of the loan."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator import events
from orchestrator.planning.hardware import Hardware
from orchestrator.runs.sweep import Trial
from orchestrator.tuning.groups import NoWorkers, WorkerGroups
from orchestrator.tuning.link import Link
from orchestrator.tuning.space import Params
from orchestrator.tuning.trials import Trials
from trainers.events import Event, Outcome, Report
from trainers.job import Job


@dataclass
class Lender:
    """The driver's end. Each method answers one request of a trial's."""

    trials: Trials
    groups: WorkerGroups
    by_id: Mapping[str, Trial]

    def look_up(self, link: Link, trial_id: str) -> None:
        link.send(self.by_id[trial_id])

    def tell(self, _link: Link, event: object) -> None:
        events.emit(event)

    def lend(self, link: Link, trial_id: str, params: Params, rung: int) -> None:
        """Sends the trial's turn, then the workers when they are free, then the events of its job."""
        trials, trial = self.trials, self.by_id[trial_id]
        trial.status, inputs = "waiting", trials.inputs(trial.number, params)
        link.send(turn := trials.turn(trial, inputs, rung))
        if (attempt := turn.attempt) is None:
            return

        def report(event: Event) -> None:
            trials.note_event(trial, attempt, event)
            link.send(event)

        # Without workers the sweep stops, which is no fault of this trial's.
        with suppress(NoWorkers), self.groups.borrow(inputs) as pool:
            trial.status = "running"
            link.send((pool.survey(), pool.workers, pool.hardware))
            link.send(trials.lessons(attempt))
            try:
                job, from_checkpoint, until_step = link.receive()
                with link.sending_errors():
                    link.send(pool.run(job, report, from_checkpoint, until_step))
                link.receive()  # The trial hangs up when it has written its record.
            finally:
                trials.note_record(trial)


@dataclass
class BorrowedPool:
    """The trial's end: a `WorkerPool` for one job. The driver has placed its workers, and ends them."""

    _link: Link
    _survey: Hardware | None
    workers: list[dict[str, Any]]
    hardware: Hardware
    moving: str | None = None

    def survey(self) -> Hardware | None:
        return self._survey

    def run(
        self,
        job: Job,
        report: Report,
        from_checkpoint: Path | None = None,
        until_step: int | None = None,
    ) -> Outcome:
        self._link.send((job, from_checkpoint, until_step))
        while not isinstance(event := self._link.receive(), Outcome):
            report(event)
        return event

    def __enter__(self) -> Self:
        return self

    def _left_to_the_driver(self, *_: Any, **__: Any) -> None:
        pass

    __exit__ = check = start = pause = release = _left_to_the_driver
