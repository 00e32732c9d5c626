"""Seats trials that are alike on one worker group, where they share each pass over the base."""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from orchestrator import events
from orchestrator.errors import ChosenAgain, MachineFault, WorkersLost, first_line
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.plan import make_plan
from orchestrator.planning.sharing import trials_per_pass
from orchestrator.training.inputs import Inputs
from orchestrator.tuning.groups import SweepPool, WorkerGroups, kind_of
from orchestrator.tuning.link import Disconnected
from orchestrator.tuning.sweep_state import SweepState
from trainers.events import Event, Outcome, OutOfMemory, Report
from trainers.faults import is_machine_fault
from trainers.job import SharedJob, TrainJob, shared_part

# For the trials that are on their way. One that comes later takes the next pass.
GATHERING_SECONDS, POLL_SECONDS = 30, 0.1


@dataclass(eq=False)
class Seat:
    """A trial's place in a pass."""

    inputs: Inputs
    key: str
    """Equal for trials that can share."""
    pool: SweepPool = field(init=False)
    taken: bool = False
    request: Future[tuple[TrainJob, Report] | None] = field(default_factory=Future)
    outcome: Future[Outcome] = field(default_factory=Future)
    left: threading.Event = field(default_factory=threading.Event)

    def run(self, job: TrainJob, report: Report) -> Outcome:
        self.request.set_result((job, report))
        return self.outcome.result()


class Passes:
    def __init__(
        self, state: SweepState, groups: WorkerGroups, largest: Inputs, hardware: Hardware
    ) -> None:
        """`hardware` is what is known before there are workers."""
        self._state, self.groups, self._settings = state, groups, state.space.settings
        self._changed = threading.Condition()
        self._waiting: list[Seat] = []
        self._led: set[str] = set()
        self._seated = 0
        draws = state.space.blind_draws
        self._most = min(draws, self._settings.concurrent or draws)
        """Lowered by a pass that fails."""
        self._together = self._fitting(largest, hardware)

    @property
    def room(self) -> int:
        """For how many trials at once. One that has no seat is why another group is started."""
        groups, together = self.groups, min(self._together, self._most)
        room = min(groups.most * together, max(together, groups.count * together + 1))
        return min(room, self._settings.concurrent or room)

    @contextmanager
    def seat(self, inputs: Inputs, job: TrainJob) -> Iterator[Seat]:
        """Waits for a group, and for the trials that will share it."""
        tokens = inputs.data.train.key, inputs.data.validation.key
        seat = Seat(inputs, repr((kind_of(inputs), shared_part(job), tokens)))
        with self._changed:
            self._waiting.append(seat)
            while not seat.taken:
                if seat.outcome.done():
                    seat.outcome.result()  # Raises why there are no workers.
                if seat.key not in self._led:
                    self._led.add(seat.key)
                    threading.Thread(
                        target=events.bound(self._lead), args=[seat], daemon=True
                    ).start()
                self._changed.wait(POLL_SECONDS)
        try:
            yield seat
        finally:
            if not seat.request.done():
                seat.request.set_result(None)
            with self._changed:
                self._seated -= 1
            seat.left.set()

    def _lead(self, first: Seat) -> None:
        """Holds a group for one pass."""
        seats: list[Seat] = []
        try:
            with self.groups.borrow(first.inputs) as pool:
                self._run(pool, seats := self._gather(first, pool))
                for seat in seats:
                    seat.left.wait()
        except Exception as error:
            with self._changed:
                if not seats:
                    self._waiting.remove(first)
                    self._led.discard(first.key)
                for seat in seats or [first]:
                    if not seat.outcome.done():
                        seat.outcome.set_exception(error)

    def _gather(self, first: Seat, pool: SweepPool) -> list[Seat]:
        runnable, deadline = self._state.runnable, time.monotonic() + GATHERING_SECONDS
        size = min(self._most, self._fitting(first.inputs, pool.hardware))
        if size > 1 and not self._settings.together:  # Groups of their own would be faster still.
            groups = min(
                self.groups.most, self.groups.count + pool.free_groups(first.inputs.layout)
            )
            size = min(size, math.ceil(runnable / groups))

        def alike() -> list[Seat]:
            return [seat for seat in self._waiting if seat.key == first.key]

        def more_are_coming() -> bool:
            return len(self._waiting) + self._seated < min(self.room, self._state.runnable)

        with self._changed:
            while len(alike()) < size and more_are_coming() and not self.groups.recalled:
                if not self._changed.wait(POLL_SECONDS) and time.monotonic() > deadline:
                    break
            largest = max(alike(), key=lambda seat: seat.inputs.lora_rank)
            self._together = self._fitting(largest.inputs, pool.hardware)
            seats = alike()[: max(1, min(size, self._together))]
            for seat in seats:
                seat.pool, seat.taken = pool, True
                self._waiting.remove(seat)
            self._seated += len(seats)
            self._led.discard(first.key)
            self._changed.notify_all()
        return seats

    def _fitting(self, inputs: Inputs, hardware: Hardware) -> int:
        counts = inputs.data.train.counts
        plan = make_plan(inputs.config, inputs.shape, hardware, inputs.data.longest)
        return trials_per_pass(plan, counts.tokens / counts.kept, self._settings.together)

    def _run(self, pool: SweepPool, seats: list[Seat]) -> None:
        requests = {seat: request for seat in seats if (request := seat.request.result())}
        for seat, (job, _) in list(requests.items()):
            # One whose micro-batch came out otherwise is as if paused at once, and asks again.
            if shared_part(job) != shared_part(next(iter(requests.values()))[0]):
                del requests[seat]
                seat.outcome.set_result(Outcome("paused"))
        if not requests:
            return
        jobs, reports = zip(*requests.values(), strict=True)

        def report(event: Event) -> None:
            for own in reports if event.member is None else [reports[event.member]]:
                own(event)

        try:
            if len(jobs) == 1:
                (job,) = jobs
                outcomes = [pool.run(job, report, job.from_checkpoint, job.until_step)]
            else:
                outcomes = list(pool.run(SharedJob(jobs), report).members)
                self._state.together = max(self._state.together, len(jobs))
        except (Exception, Disconnected) as error:
            failure = self._failure(error, len(jobs))
            for seat in requests:
                seat.outcome.set_exception(failure)
        else:
            for seat, outcome in zip(requests, outcomes, strict=True):
                seat.outcome.set_result(outcome)

    def _failure(self, error: BaseException, trials: int) -> BaseException:
        """What each trial of a pass is told. None fails for having shared it."""
        if isinstance(error, Disconnected):
            return WorkersLost("The process of a trial in the same pass was lost.")
        if trials == 1 or isinstance(error, MachineFault) or is_machine_fault(error):
            return error
        self._most = trials // 2 if isinstance(error, OutOfMemory) else 1
        way = f"at most {self._most} share a pass" if self._most > 1 else "each has its own passes"
        events.warn(
            f"{trials} trials failed together, so {way}, which is slower. {first_line(error)}"
        )
        return ChosenAgain(f"It will share its passes with fewer. {first_line(error)}")
