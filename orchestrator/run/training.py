"""`raysft train`: check everything, train or resume, deliver the best step, test it blind."""

import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.blind.display import show_blind_test
from orchestrator.blind.exam import Exam, TrainingAnswers
from orchestrator.config.schema import Config
from orchestrator.data.preparation import PreparedData, prepare_data
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.model import Model, open_model
from orchestrator.pool.pool import Pool
from orchestrator.run.display import show_inputs
from orchestrator.run.files import link_or_copy, publish_folder, write_atomically
from orchestrator.run.folder import RunFolder
from orchestrator.run.identity import changed_contents, changed_keys, refuse_changes
from orchestrator.run.jobs import check_software, train_job
from orchestrator.run.journal import Journal
from orchestrator.run.record import new_record, now
from orchestrator.terminal import Terminal
from trainers.events import Outcome
from trainers.job import TrainJob
from trainers.schedule import Cadence

CARRIED_OVER = ("attempts", "warnings", "hardware", "setup", "performance")
MOST_ROWS_NAMED = 16


def train_run(config: Config, terminal: Terminal) -> dict[str, Any]:
    folder = RunFolder(config.output / config.name)
    check_software(config)
    previous = _begun_run(folder, config)
    same_source = previous and previous["model"]["path"] == config.model.path
    model = open_model(
        config.model, terminal, previous["model"]["revision"] if previous and same_source else None
    )
    data = prepare_data(config, model, terminal)
    job = train_job(config, model, data, folder, terminal)
    exam = (
        Exam(config, model, data.test, TrainingAnswers.of(data.train), terminal)
        if data.test
        else None
    )
    record = new_record(config, model, data, job)
    with folder.locked():
        # Read again: another driver may have worked here in the meantime.
        if (previous := _begun_run(folder, config)) is None:
            folder.forget_start()
        else:
            refuse_changes(changed_contents(previous, record), folder.path)
            if previous["status"] == "finished":
                _show_finished(previous, record, folder, terminal)
                return previous
            record |= {key: previous[key] for key in CARRIED_OVER}
        Attempt(config, model, data, job, exam, folder, record, terminal).run()
    return record


def _begun_run(folder: RunFolder, config: Config) -> dict[str, Any] | None:
    """The record of a run that has taken a step. Before that, there is nothing to protect."""
    record = folder.read_record()
    if record is None:
        return None
    steps = [
        *folder.checkpoint_steps(),
        record["last_step"],
        *(line["step"] for line in folder.read_metrics()),
    ]
    if not any(steps):
        return None
    refuse_changes(changed_keys(record["config"], config.recorded()), folder.path)
    return record


def _show_finished(
    previous: dict[str, Any], wanted: dict[str, Any], folder: RunFolder, terminal: Terminal
) -> None:
    terminal.say(f"{folder.path} has already finished. To train again, choose another name.")
    changes = changed_keys(previous["config"], wanted["config"], among=("blind_test",))
    tests = [record["data"].get("test", {}).get("input_sha256") for record in (previous, wanted)]
    if changes or tests[0] != tests[1]:
        terminal.warn(
            f"The blind test was not repeated for the changed {'; '.join(changes) or 'data.test'}. "
            "`raysft eval` does that."
        )
    _show_result(previous, folder, terminal)


def _show_result(record: dict[str, Any], folder: RunFolder, terminal: Terminal) -> None:
    if record["blind_test"]:
        show_blind_test(record["blind_test"], terminal)
    else:
        terminal.say(
            "No blind test: a lower loss is not proof. Give data.test, or use `raysft eval`."
        )
    best, result = record["best"], folder.result(full=record["config"]["lora"] is None)
    terminal.say(
        f"Best step {best['step']}, validation loss {best['val_loss']:.4f}: {result}", "bold"
    )


@dataclass
class Attempt:
    """One driver's work on a run. However it ends, short of SIGKILL, the record says how."""

    config: Config
    model: Model
    data: PreparedData
    job: TrainJob
    exam: Exam | None
    folder: RunFolder
    record: dict[str, Any]
    terminal: Terminal

    def run(self) -> None:
        record, folder = self.record, self.folder
        self._journal = Journal(self.config, folder, record, self.terminal)
        self._stage = "training"
        for earlier in record["attempts"]:
            earlier["status"] = earlier["status"].replace("running", "killed")
        parallel = record["config"]["parallel"]
        record["attempts"].append(
            {"started": now(), "status": "running", "from_step": 0, "parallel": parallel}
        )
        with Pool(self.config, self.model, folder.staging, self.terminal) as pool:
            try:
                self._work(pool)
            except KeyboardInterrupt:
                self._end("interrupted")
                self.terminal.say("Interrupted. The same command goes on from the last checkpoint.")
                raise
            except Exception as error:
                raise self._failed(error) from error
            self._end("finished")
            _show_result(record, folder, self.terminal)

    def _work(self, pool: Pool) -> None:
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
        if ending is None:
            pool.start()
            record["hardware"] = pool.hardware
            outcome = pool.run(job, journal, checkpoint)
            journal.close_bar()
            record["performance"]["peak_memory_gib"] = outcome.peak_memory_bytes / 2**30
            ending = outcome.ending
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
