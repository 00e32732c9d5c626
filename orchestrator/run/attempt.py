"""One driver's work on a run: train or resume, deliver the best step, test it blind."""

import traceback
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.blind.exam import Exam
from orchestrator.config.schema import Config
from orchestrator.data.preparation import PreparedData
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.model import Model
from orchestrator.planning.layout import Layout
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.proposals import refuse_what_cannot_fit
from orchestrator.planning.shape import ModelShape
from orchestrator.pool.pool import Pool
from orchestrator.report import write_report
from orchestrator.run.display import show_inputs
from orchestrator.run.files import link_or_copy, publish_folder, write_atomically
from orchestrator.run.folder import RunFolder
from orchestrator.run.journal import Journal
from orchestrator.run.record import now
from orchestrator.terminal import Terminal
from orchestrator.tracking import check_tracking, tracked
from trainers.events import Outcome
from trainers.job import TrainJob
from trainers.schedule import Cadence

MOST_ROWS_NAMED = 16


@dataclass
class Attempt:
    """However it ends, short of SIGKILL, the record says how."""

    config: Config
    model: Model
    shape: ModelShape
    layout: Layout
    data: PreparedData
    job: TrainJob
    exam: Exam | None
    folder: RunFolder
    record: dict[str, Any]
    terminal: Terminal

    def run(self, pool: Pool, until_step: int | None) -> None:
        check_tracking(self.config)
        if self.record.get("trial"):  # Its sweep tracks it, and draws it with the others.
            self._run(pool, until_step)
            return
        try:
            with ExitStack() as self._trackers:
                self._run(pool, until_step)
        finally:
            with suppress(OSError):
                self._journal.write()  # With what the trackers said as they ended.
            if self.record["status"] != "paused":
                write_report(self.folder.path, self.terminal)

    def _run(self, pool: Pool, until_step: int | None) -> None:
        record, folder = self.record, self.folder
        self._journal = Journal(self.config, folder, record, self.terminal)
        self._stage = "training"
        for earlier in record["attempts"]:
            earlier["status"] = earlier["status"].replace("running", "killed")
        record["attempts"].append(
            {
                "id": uuid.uuid4().hex[:12],
                "started": now(),
                "status": "running",
                "from_step": 0,
                "parallel": record["config"]["parallel"],
            }
        )
        try:
            status = self._work(pool, until_step)
        except KeyboardInterrupt:
            self._end("interrupted")
            self.terminal.say("Interrupted. The same command goes on from the last checkpoint.")
            raise
        except Exception as error:
            raise self._failed(error) from error
        self._end(status)

    def _work(self, pool: Pool, until_step: int | None) -> str:
        record, folder, job, journal = self.record, self.folder, self.job, self._journal
        if not folder.record_file.exists():
            journal.write()
        show_inputs(record, self.terminal)
        self._store_inputs()
        checkpoint = ending = None
        if state := folder.rewind(self.terminal):
            progress = state.progress
            record["last_step"] = record["attempts"][-1]["from_step"] = progress.step
            checkpoint = folder.checkpoint(progress.step)
            ending = Cadence(job.steps, job.eval_every, job.patience).ending(progress)
            journal.deliver_best(progress)
            self.terminal.say(f"Resuming from step {progress.step}.")
        journal.write()
        if not record.get("trial"):
            self._trackers.enter_context(tracked(self.config, folder.path, self.terminal))
        if ending is None:
            plan = self._place(pool)
            sized = replace(job, micro_batch=plan.micro_batch, recompute=plan.work.recompute)
            outcome = pool.run(sized, journal, checkpoint, until_step)
            journal.close_bar()
            record["performance"]["peak_memory_gib"] = outcome.peak_memory_bytes / 2**30
            ending = outcome.ending
            if ending == "paused":
                return ending
            if ending == "diverged":
                record["ending"] = ending
                raise RunFailed(self._explain_divergence(outcome))
        record["ending"] = ending
        if ending == "early_stopped":
            self.terminal.say(
                f"Stopped early at step {record['last_step']}: no new best in {job.patience} validations."
            )
        if record["best"]["step"] == 0:
            self.terminal.warn(
                "No step lowered the validation loss, so the result is the unchanged model. Check train.lr."
            )
        journal.write()
        if self.exam is not None:
            self._stage = "blind_test"
            result = folder.result(full=job.lora is None)
            record["blind_test"] = self.exam.take(pool, result, folder.staging, folder.path)
        return "finished"

    def _place(self, pool: Pool) -> Plan:
        """Memory is checked before a GPU is held if the cluster names its cards, and again after."""
        config, length = self.config, self.data.longest
        if (known := pool.survey()) is not None:
            refuse_what_cannot_fit(make_plan(config, self.shape, known, length), self.terminal)
        if self.exam and (workers := config.blind_test.workers):
            try:
                pool.check(Layout(workers))
            except InputError as error:
                raise InputError(
                    str(error).replace("parallel.workers", "blind_test.workers")
                ) from None
        pool.start(self.layout)
        hardware = replace(pool.hardware, per_node=known.per_node) if known else pool.hardware
        refuse_what_cannot_fit(
            plan := make_plan(config, self.shape, hardware, length), self.terminal
        )
        self.record["hardware"], self.record["plan"] = pool.seats, plan.summary()
        self.record["performance"]["predicted_memory_gib"] = plan.peak_bytes / 2**30
        return plan

    def _store_inputs(self) -> None:
        """In the run folder, where every worker reaches them and no cache is cleared."""
        folder = self.folder
        for split in (self.data.train, self.data.validation):
            if not folder.tokens(split.name).exists():
                link_or_copy(split.tokens, folder.tokens(split.name))
        if not folder.tokenizer.exists():
            self.model.template.tokenizer.save_pretrained(draft := folder.staging / "tokenizer")
            publish_folder(draft, folder.tokenizer, folder.staging)

    def _explain_divergence(self, outcome: Outcome) -> str:
        rows = [self.data.train.locate(row) for row in outcome.suspect_rows[:MOST_ROWS_NAMED]]
        what = "loss or its gradient" if rows else "validation loss"
        more = ", ..." if len(outcome.suspect_rows) > len(rows) else ""
        named = f" That step's rows: {', '.join(rows)}{more}." if rows else ""
        if outcome.step == 0:
            remedy = (
                "The untrained model gives that: check its weights, and try another model.dtype."
            )
        else:
            remedy = "Under another name, try a lower train.lr, a longer train.warmup, or another model.dtype."
        return f"The {what} is NaN or infinite at step {outcome.step}.{named} {remedy}"

    def _failed(self, error: Exception) -> Exception:
        """Records the failure, and gives the error to show."""
        record, folder = self.record, self.folder
        if isinstance(error, RunFailed | InputError):
            message, details = str(error), getattr(error, "details", None)
        else:
            message, details = (
                f"{type(error).__name__}: {first_line(error)}",
                traceback.format_exc(),
            )
        record["error"] = {"stage": self._stage, "message": message}
        lines = [message]
        with suppress(OSError):  # The disk may be the cause.
            self._end("failed")
            if details:
                write_atomically(log := folder.path / "error.log", details)
                lines.append(f"Details: {log}")
        if best := record["best"]:
            lines.append(
                f"The best so far, step {best['step']}, is in {folder.result(full=self.job.lora is None)}."
            )
            if record["ending"] != "diverged":
                lines.append("The same command goes on from the last checkpoint.")
        kind = InputError if isinstance(error, InputError) else RunFailed
        return kind("\n".join(lines))

    def _end(self, status: str) -> None:
        self._journal.close_bar()
        self.record["status"] = status
        self.record["attempts"][-1] |= {
            "status": status,
            "ended": now(),
            "error": self.record["error"],
        }
        self._journal.write()
