"""One driver's work on a run: train or resume, deliver the best step, test it blind."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data.preparation import PreparedData
from orchestrator.errors import ChosenAgain, InputError, RunFailed
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.files.atomic import publish_folder, write_atomically
from orchestrator.models.model import CHANGED_TOKENIZER, Model
from orchestrator.planning.checks import elastic_layouts, with_workers
from orchestrator.planning.fallback import Choice, Shortfall, next_choice, starting_choice
from orchestrator.planning.fitting import refuse_what_cannot_fit
from orchestrator.planning.layout import Layout
from orchestrator.planning.length import cost_of_cut
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.shape import ModelShape
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.endings import (
    NOTHING_LEARNT,
    explain_divergence,
    explain_error,
    explain_nothing_learnt,
)
from orchestrator.runs.events import RunStarted
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.hiding import record_to_show
from orchestrator.runs.identity import (
    Change,
    begun_run,
    changed_contents,
    refuse_changes,
)
from orchestrator.runs.parts import RecordedPlan, RecordedShortfall, Stage, TrainingAnswers
from orchestrator.runs.record import AttemptStatus, Record, Status
from orchestrator.runs.result import is_own_export, own_template, same_tokenizer
from orchestrator.runs.resuming import rewind
from orchestrator.runs.tokens import SeenTokens, store_tokens
from orchestrator.tracking import check_tracking
from orchestrator.training.inputs import Inputs
from orchestrator.training.jobs import train_job
from orchestrator.training.new_record import new_record
from orchestrator.training.recorder import Recorder
from orchestrator.training.retries import Retries
from orchestrator.training.termination import pausing_on_sigterm
from trainers.events import Ending, OutOfMemory
from trainers.job import TrainJob
from trainers.schedule import Cadence


@dataclass
class Attempt:
    """However it ends, short of SIGKILL, the record says how."""

    config: Config
    model: Model
    shape: ModelShape
    layout: Layout
    data: PreparedData
    job: TrainJob
    evaluator: Evaluator | None
    folder: RunFolder
    record: Record
    must_learn: bool = True
    """Whether a run whose best step is 0 has failed. A sweep's trial has only lost."""
    others_shortfalls: Sequence[Shortfall] = ()
    """What has run out of memory in a sweep's other trials."""

    @property
    def cadence(self) -> Cadence:
        return Cadence(self.job.steps, self.job.eval_every, self.job.patience)

    def run(
        self,
        pool: WorkerPool,
        until_step: int | None,
        *,
        restarts: bool,
        warnings: list[str],
        on_rewound: Callable[[], object] = lambda: None,
    ) -> None:
        """With `restarts`, it finds new workers by itself after a fault, a drain or a lack of memory."""
        self._on_rewound = on_rewound
        self._recorder = Recorder(self.config, self.folder, self.record, warnings)
        # Kept even from a run that took no step, since that is where memory most often runs out.
        stored = self.folder.read_record()
        self.record.out_of_memory = stored.out_of_memory if stored else []
        self._tries = 0
        self._stage: Stage = "training"
        self.record.begin_attempt()
        try:
            if restarts:
                status = Retries(self.config.parallel.retries).run(
                    partial(self._work_through_moves, pool, until_step),
                    partial(self._recover, pool),
                    self.folder.last_saved_step,
                )
            else:
                status = self._work(pool, until_step)
            self._end(status)
        except KeyboardInterrupt:
            with suppress(OSError):
                self._end("interrupted")
            events.say("Interrupted. The same command goes on from the last checkpoint.")
            raise
        except Exception as error:
            raise self._failed(error) from error

    def write_record(self) -> None:
        self._recorder.write()

    def _work_through_moves(self, pool: WorkerPool, until_step: int | None) -> Status:
        while (status := self._work(pool, until_step)) == "paused" and pool.moving:
            self._restart("moved", f"{pool.moving.capitalize()}.")
            events.say(f"Saved step {self.record.last_step}, as {pool.moving}.")
        return status

    def _recover(self, pool: WorkerPool, error: Exception, pause: float) -> None:
        cause, details = explain_error(error)
        pool.release()
        self._restart("failed", cause, details)
        if isinstance(error, ChosenAgain):
            events.warn(cause)
        else:
            when = f" in {pause:g} s" if pause else ""
            events.say(f"{cause.rstrip('.')}. Trying again{when}.")

    def _work(self, pool: WorkerPool, until_step: int | None) -> Status:
        record, folder, job, recorder = self.record, self.folder, self.job, self._recorder
        self._tries += 1
        if not folder.record_file.exists():
            recorder.write()
        if self._tries == 1:
            events.emit(RunStarted(record))
        else:
            folder.renew_staging()
        before, ending = folder.read_metrics(), None
        start = rewind(folder, record, self.cadence, self.model.save_tokenizer)
        checkpoint, progress = start.checkpoint, start.progress
        self._store_inputs()
        record.resume(progress.step if progress else 0, before)
        recorder.resume(progress)
        if progress:
            ending = self.cadence.ending(progress)
            events.say(f"Resuming from step {progress.step}.")
        recorder.write()
        self._on_rewound()
        ending = ending or self._train(pool, checkpoint, until_step)
        if ending == "paused":
            return ending
        recorder.end_training()
        record.ending = ending
        if ending == "early_stopped":
            events.say(
                f"Stopped early at step {record.last_step}: no new best in {job.patience} validations."
            )
        if record.best_step == 0:
            if self.must_learn and record.trial is None:
                raise RunFailed(explain_nothing_learnt(record))
            events.warn(NOTHING_LEARNT)
        recorder.write()
        if self.evaluator is not None:
            self._stage = "blind_test"
            result = folder.result(full=job.lora is None)
            record.blind_test = self.evaluator.evaluate(pool, result, folder.staging, folder.path)
        return "finished"

    def _train(self, pool: WorkerPool, checkpoint: Path | None, until_step: int | None) -> Ending:
        plan = self._place(pool)
        choice = self._choose(plan)
        job = replace(
            self.job,
            staging=self.folder.staging,
            micro_batch=choice.limit(plan),
            recompute=choice.recompute,
        )
        try:
            with pausing_on_sigterm(pool.pause):
                outcome = pool.run(job, self._recorder, checkpoint, until_step)
        except OutOfMemory as error:
            self._choose_again(plan, choice, error)
            raise
        self._recorder.close_bar()
        self.record.performance.peak_memory_gib = outcome.peak_memory_bytes / 2**30
        if outcome.ending == "diverged":
            self.record.ending = outcome.ending
            raise RunFailed(explain_divergence(outcome, self.data.train))
        return outcome.ending

    def _place(self, pool: WorkerPool) -> Plan:
        """Memory is checked before a GPU is held if the cluster names its cards, and again after."""
        config, length = self.config, self.data.longest
        cost = partial(cost_of_cut, (self.data.train, self.data.validation), config.data.overlong)
        if (known := pool.survey()) is not None:
            refuse_what_cannot_fit(make_plan(config, self.shape, known, length), cost)
            if self.evaluator:
                self.evaluator.check_memory(known)
        if self.evaluator and (workers := config.blind_test.workers):
            try:
                pool.check(Layout(workers))
            except InputError as error:
                raise InputError(
                    str(error).replace("parallel.workers", "blind_test.workers")
                ) from None
        larger = elastic_layouts(config, self.shape)
        if (most := (larger or [self.layout])[-1].world) < (config.parallel.max_workers or 0):
            events.warn(
                f"The run grows to {most} workers at most: the layout and train.global_batch allow no more."
            )
        pool.start(self.layout, *larger)
        self.record.note_workers(pool.workers)
        hardware = replace(pool.hardware, per_node=known.per_node) if known else pool.hardware
        plan = make_plan(with_workers(config, len(pool.workers)), self.shape, hardware, length)
        refuse_what_cannot_fit(plan, cost)
        if self.evaluator:
            self.evaluator.check_memory(hardware)
        return plan

    def _choose(self, plan: Plan) -> Choice:
        choice = starting_choice(plan, [*shortfalls_in(self.record), *self.others_shortfalls])
        if choice != Choice.of(plan) and self._tries == 1:
            events.warn(
                f"Taking {choice.describe(plan)}, as the plan's choice has run out of memory before. "
                "train.micro_batch and train.recompute set them."
            )
        chosen = choice.applied_to(plan)
        self.record.plan = RecordedPlan.model_validate(chosen.summary())
        self.record.performance.predicted_memory_gib = chosen.peak_bytes / 2**30
        return choice

    def _choose_again(self, plan: Plan, failed: Choice, error: OutOfMemory) -> None:
        """Returns if nothing that is ours to choose could help."""
        if error.doing == "loading the model":
            return
        met = Shortfall.met(failed, plan, error.doing)
        self.record.out_of_memory.append(RecordedShortfall(**asdict(met)))
        if next_choice(plan, shortfalls_in(self.record)):
            choice = starting_choice(plan, [*shortfalls_in(self.record), *self.others_shortfalls])
            raise ChosenAgain(
                f"Out of memory while {error.doing}, with {failed.describe(plan)}. "
                f"The run goes on with {choice.describe(plan)}.",
                explain_error(error)[1],
            ) from error

    def _store_inputs(self) -> None:
        """In the run folder, where every worker reaches them and no cache is cleared."""
        folder = self.folder
        store_tokens(self.data, folder, self.record)
        if not folder.tokenizer.exists():
            self.model.save_tokenizer(draft := folder.staging / "tokenizer")
            publish_folder(draft, folder.tokenizer, folder.staging)

    def _restart(self, status: AttemptStatus, cause: str, details: str | None = None) -> None:
        self._recorder.close_bar()
        self.record.end_attempt(status, cause)
        with suppress(OSError):  # The disk may be the cause.
            self._recorder.write()
            if details:
                write_atomically(self.folder.path / "error.log", details)
        self.record.begin_attempt()

    def _failed(self, error: Exception) -> Exception:
        """Records the failure, and gives the error to show."""
        record, folder = self.record, self.folder
        message, details = explain_error(error)
        record.fail(self._stage, message)
        lines = [message]
        with suppress(OSError):  # The disk may be the cause.
            self._end("failed")
            if details:
                write_atomically(log := folder.path / "error.log", details)
                lines.append(f"Details: {log}")
        if (best := record.best) and (best.step or not record.ending):
            result = folder.result(full=self.job.lora is None)
            if best.step:
                lines.append(f"The best so far, step {best.step}, is in {result}.")
            if record.ending != "diverged":
                lines.append("The same command goes on from the last checkpoint.")
        kind = InputError if isinstance(error, InputError) else RunFailed
        return kind("\n".join(lines))

    def _end(self, status: Status) -> None:
        self._recorder.close_bar()
        self.record.end(status)
        self._recorder.write()


def shortfalls_in(record: Record) -> list[Shortfall]:
    known = set(RecordedShortfall.model_fields)
    return [Shortfall(**entry.model_dump(include=known)) for entry in record.out_of_memory]


def new_attempt(inputs: Inputs, folder: RunFolder) -> Attempt:
    check_tracking(inputs.config)
    config, model, data, layout = inputs.config, inputs.model, inputs.data, inputs.layout
    job = train_job(config, model, data, inputs.lora, layout, folder)
    answers = TrainingAnswers.of(data.train)
    seen = SeenTokens(data.train.tokens, data.validation.tokens)
    evaluator = Evaluator(config, model, data.test, answers, seen) if data.test else None
    record = new_record(config, model, data, job)
    return Attempt(config, model, inputs.shape, layout, data, job, evaluator, folder, record)


def take_over(attempt: Attempt) -> Record | None:
    """Joins the attempt to what its locked folder holds. If that is a finished run, gives its record."""
    if (previous := begun_run(attempt.folder, attempt.config)) is None:
        attempt.folder.forget_start()
        return None
    refuse_changes(changed_inputs(attempt, previous), attempt.folder.path)
    if previous.status == "finished":
        return previous
    # The new record lacks the values of `env`, by which a secret in an old message is known.
    attempt.record.carry_over(record_to_show(previous))
    return None


def changed_inputs(attempt: Attempt, previous: Record) -> list[Change]:
    """The model, template and data, against those of the run in the attempt's folder."""
    folder, model = attempt.folder, attempt.model
    if changes := changed_contents(previous, attempt.record, model):
        return changes
    # A record without `tensors` and `tokenizer` cannot tell these by itself.
    if is_own_export(model, folder, previous):
        return [Change("model.path", "it is this run's own merged model")]
    if previous.model.tokenizer is None and not model.spec.revision:
        with suppress(InputError):  # Then the run's own is lost, and is made again.
            own = own_template(folder, previous, attempt.config, model.spec.folder)
            if not same_tokenizer(own, model.template):
                return [Change("model.path", CHANGED_TOKENIZER)]
    return []
