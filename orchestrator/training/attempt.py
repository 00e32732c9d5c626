"""One driver's work on a run: train or resume, deliver the best step, test it blind."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from orchestrator import events
from orchestrator.errors import ChosenAgain, InputError, RunFailed
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.files.atomic import publish_folder
from orchestrator.planning.advice.fallback import Shortfall
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.delivery import result_of
from orchestrator.runs.endings import (
    GOES_ON,
    NOTHING_LEARNT,
    explain_divergence,
    explain_error,
    explain_nothing_learnt,
)
from orchestrator.runs.events import RunStarted
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.parts import Stage
from orchestrator.runs.record import Record, Status
from orchestrator.runs.resuming import Start, rewind
from orchestrator.runs.tokens import store_tokens
from orchestrator.tracking import check_tracking
from orchestrator.training.inputs import Inputs
from orchestrator.training.jobs import train_job
from orchestrator.training.micro_batch import choose_again, choose_micro_batch
from orchestrator.training.new_record import new_record
from orchestrator.training.placement import place_workers
from orchestrator.training.recorder import Recorder
from orchestrator.training.retries import Retries
from orchestrator.training.termination import pausing_on_sigterm
from trainers.events import Ending, OutOfMemory
from trainers.job import TrainJob
from trainers.schedule import Cadence


@dataclass
class Attempt:
    """However it ends, short of SIGKILL, the record says how."""

    inputs: Inputs
    job: TrainJob
    evaluator: Evaluator | None
    folder: RunFolder
    record: Record
    must_learn: bool = True
    """Whether a run whose best step is 0 has failed. A sweep's trial has only lost."""
    others_shortfalls: Sequence[Shortfall] = ()
    """What has run out of memory in a sweep's other trials."""
    _started: bool = field(default=False, init=False)
    _tries: int = field(default=0, init=False)
    _stage: Stage = field(default="training", init=False)

    @property
    def cadence(self) -> Cadence:
        return Cadence(self.job.steps, self.job.eval_every, self.job.patience)

    def run(self, pool: WorkerPool, until_step: int | None, *, restarts: bool = True) -> None:
        """With `restarts`, it finds new workers by itself after a fault, a drain or a lack of memory."""
        self._recorder = recorder = Recorder(self.folder, self.record, self.job.reference_key)
        recorder.begin()
        try:
            if restarts:
                status = Retries(self.inputs.config.parallel.retries).run(
                    partial(self._work_through_moves, pool, until_step),
                    partial(self._recover, pool),
                    self.folder.last_saved_step,
                )
            else:
                status = self._work(pool, until_step)
            recorder.end(status)
        except KeyboardInterrupt:
            with suppress(OSError):
                recorder.end("interrupted")
            events.say(f"Interrupted. {GOES_ON}")
            raise
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else RunFailed
            raise kind(recorder.fail(self._stage, error)) from error

    def _work_through_moves(self, pool: WorkerPool, until_step: int | None) -> Status:
        while (status := self._work(pool, until_step)) == "paused" and pool.moving:
            self._recorder.restart("moved", f"{pool.moving.capitalize()}.")
            events.say(f"Saved step {self.record.last_step}, as {pool.moving}.")
        return status

    def _recover(self, pool: WorkerPool, error: Exception, pause: float) -> None:
        cause, details = explain_error(error)
        pool.release()
        self._recorder.restart("failed", cause, details)
        if isinstance(error, ChosenAgain):
            events.warn(cause)
        else:
            when = f" in {pause:g} s" if pause else ""
            events.say(f"{cause.rstrip('.')}. Trying again{when}.")

    def _work(self, pool: WorkerPool, until_step: int | None) -> Status:
        """One try, from the newest checkpoint to the end of the blind test."""
        start = self._resume()
        ended = self.cadence.ending(start.progress) if start.progress else None
        ending = ended or self._train(pool, start.checkpoint, until_step)
        if ending == "paused":
            return ending
        self._recorder.end_training(ending)
        self._judge_training()
        self._recorder.write()
        if self.evaluator:
            self._stage, folder = "blind_test", self.folder
            result = result_of(folder, self.record)
            scores = self.evaluator.evaluate(pool, result, folder, folder.path)
            self.record.note_blind_test(scores)
        return "finished"

    def _resume(self) -> Start:
        folder, save_tokenizer = self.folder, self.inputs.model.save_tokenizer
        self._tries += 1
        if not folder.record_file.exists():
            self._recorder.write()
        if self._tries > 1:
            folder.renew_staging()
        curve = folder.read_metrics()
        start = rewind(folder, self.record, self.cadence, save_tokenizer)
        # In the run folder, where every worker reaches them and no cache is cleared.
        store_tokens(self.inputs.data, folder, self.record)
        self.inputs.lineage.store(folder, self.record)
        if not folder.tokenizer.exists():
            save_tokenizer(draft := folder.staging / "tokenizer")
            publish_folder(draft, folder.tokenizer, folder.staging)
        self._recorder.resume(start.progress, curve)
        if not self._started:
            self._started = True
            events.emit(RunStarted(self.record))
        if start.progress:
            events.say(f"Resuming from step {start.progress.step}.")
        return start

    def _train(self, pool: WorkerPool, checkpoint: Path | None, until_step: int | None) -> Ending:
        record, others = self.record, self.others_shortfalls
        plan = place_workers(pool, self.inputs, self.evaluator, record)
        choice = choose_micro_batch(plan, record, others, announce=self._tries == 1)
        job = replace(
            self.job,
            staging=self.folder.staging,
            reference=self.folder.reference if self.folder.reference.exists() else None,
            micro_batch=choice.limit(plan),
            recompute=choice.recompute,
            kept_layers=choice.kept_layers,
        )
        try:
            with pausing_on_sigterm(pool.pause), self._recorder.bar:
                outcome = pool.run(job, self._recorder, checkpoint, until_step)
        except OutOfMemory as error:
            choose_again(plan, choice, error, record, others)
            raise
        record.note_peak_memory(outcome.peak_memory_bytes)
        if outcome.ending == "diverged":
            record.end_training(outcome.ending)
            raise RunFailed(explain_divergence(outcome, self.inputs.data.train))
        return outcome.ending

    def _judge_training(self) -> None:
        record = self.record
        if record.ending == "early_stopped":
            events.say(
                f"Stopped early at step {record.last_step}: no new best in {self.job.patience} "
                "validations."
            )
        if record.best_step == 0:
            if self.must_learn and record.trial is None:
                raise RunFailed(explain_nothing_learnt(record))
            record.note_warnings([NOTHING_LEARNT])


def new_attempt(inputs: Inputs, folder: RunFolder) -> Attempt:
    check_tracking(inputs.config)
    job = train_job(inputs, folder)
    return Attempt(inputs, job, inputs.new_evaluator(), folder, new_record(inputs, job))
