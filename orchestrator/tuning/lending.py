"""Lends one of the driver's worker groups to a trial's process: both ends of the loan."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from orchestrator import events
from orchestrator.planning.hardware import Hardware
from orchestrator.runs.sweep import Trial
from orchestrator.tuning.groups import NoWorkers
from orchestrator.tuning.link import Link
from orchestrator.tuning.passes import Passes
from orchestrator.tuning.policy import Order
from orchestrator.tuning.space import Params
from orchestrator.tuning.sweep_state import SweepState
from orchestrator.tuning.trials import Trials
from trainers.events import Event, Outcome, Report
from trainers.job import Job, TrainJob


@dataclass
class Lender:
    """The driver's end. Each method answers one request of a trial's."""

    state: SweepState
    trials: Trials
    passes: Passes
    by_id: Mapping[str, Trial]

    def look_up(self, link: Link, trial_id: str) -> None:
        trial = self.by_id[trial_id]
        # An order may have been withdrawn since Tune chose the trial. Then it repeats its last report.
        last = Order(max(0, len(trial.rung_losses) - 1), rows=1)
        link.send((trial, self.state.orders.get(trial.number, last)))

    def tell(self, _link: Link, event: object) -> None:
        events.emit(event)

    def lend(self, link: Link, trial_id: str, params: Params, order: Order) -> None:
        """Sends the trial's turn, then the workers when they are free, then the events of its job."""
        trials, trial = self.trials, self.by_id[trial_id]
        trial.status, inputs = "waiting", trials.inputs(trial.number, params)
        link.send(turn := trials.turn(trial, inputs, order))
        if (attempt := turn.attempt) is None:
            return

        def report(event: Event) -> None:
            trials.note_event(trial, attempt, event)
            link.send(event)

        # Without workers the sweep stops, which is no fault of this trial's.
        with suppress(NoWorkers), self.passes.seat(inputs, attempt.job) as seat:
            trial.status, pool = "running", seat.pool
            link.send((pool.survey(), pool.workers, pool.hardware))
            link.send(trials.lessons(attempt))
            try:
                job = link.receive()
                with link.sending_errors():
                    link.send(seat.run(job, report))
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
        assert isinstance(job, TrainJob)
        self._link.send(replace(job, from_checkpoint=from_checkpoint, until_step=until_step))
        while not isinstance(event := self._link.receive(), Outcome):
            report(event)
        return event

    def __enter__(self) -> Self:
        return self

    def _left_to_the_driver(self, *_: Any, **__: Any) -> None:
        pass

    __exit__ = check = start = pause = release = _left_to_the_driver
