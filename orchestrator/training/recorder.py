"""Writes an attempt into the run folder: its job's events as they arrive, and how it ends."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.files.atomic import write_atomically
from orchestrator.runs.checkpoints import publish_checkpoint
from orchestrator.runs.delivery import deliver, is_as_delivered, result_of
from orchestrator.runs.endings import explain_error, explain_what_is_left
from orchestrator.runs.events import SetupWarned, Validated, WorkersReady
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.parts import Best, Setup, Stage
from orchestrator.runs.record import AttemptStatus, Metrics, Record, RunEnding, Status
from orchestrator.runs.row_losses import add_row_losses
from trainers.events import Event, Measured, Notice, Ready, Referenced, RowLosses, Saved
from trainers.schedule import Progress

# Steps that are taken again give the same loss within this.
SAME_LOSS = 1e-4


class Recorder:
    def __init__(self, folder: RunFolder, record: Record, reference_key: str) -> None:
        self._folder, self._record, self._reference_key = folder, record, reference_key
        self.bar = ExitStack()
        """Enter it around a job, whose progress bar it holds."""
        self._advance: events.Advance | None = None
        self._progress: Progress | None = None
        self._delivered: object = None

    def __call__(self, event: Event) -> None:
        match event:
            case Notice(text, warning):
                events.emit(SetupWarned(text) if warning else events.Said(text))
            case Ready(chosen):
                setup = self._record.note_setup(chosen)
                events.emit(WorkersReady(self._record))
                _warn_of_experts(setup)
                self._start_bar()
                self.write()
            case Measured(metrics):
                self._measured(metrics)
            case RowLosses():
                add_row_losses(self._folder, event)
            case Referenced():
                with self._folder.reference.open("ab") as file:
                    file.write(event.line(self._reference_key))
            case Saved(step, draft):
                keep = self._record.config.train.keep_checkpoints
                self._progress = progress = publish_checkpoint(self._folder, draft, keep).progress
                if progress.best_step == step or Best.of(progress) != self._record.best:
                    self._deliver(progress, last=False)
                self.write()

    def begin(self) -> None:
        # Kept even from a run that took no step, since that is where memory most often runs out.
        stored = self._folder.read_record()
        self._record.note_shortfalls(stored.out_of_memory if stored else [])
        self._record.begin_attempt()

    def resume(self, progress: Progress | None, curve: Metrics) -> None:
        """`curve` is as the last attempt left it, before it was rewound to `progress`."""
        self._record.resume(progress.step if progress else 0, curve)
        self._progress = progress
        if progress and Best.of(progress) != self._record.best:
            self._deliver(progress, last=False)
        self.write()

    def restart(self, status: AttemptStatus, cause: str, details: str | None = None) -> None:
        self._record.end_attempt(status, cause)
        with suppress(OSError):  # The disk may be the cause.
            self.write()
            if details:
                write_atomically(self._folder.error_log, details)
        self._record.begin_attempt()

    def end_training(self, ending: RunEnding) -> None:
        if self._progress and Best.of(self._progress) != self._record.best:
            self._deliver(self._progress, last=True)
        self._record.end_training(ending)

    def end(self, status: Status) -> None:
        self._record.end(status)
        self.write()

    def fail(self, stage: Stage, error: Exception) -> str:
        """Gives what to tell the user."""
        folder, record = self._folder, self._record
        message, details = explain_error(error)
        record.fail(stage, message)
        lines = [message]
        with suppress(OSError):  # The disk may be the cause.
            self.end("failed")
            if details:
                write_atomically(folder.error_log, details)
                lines.append(f"Details: {folder.error_log}")
        return "\n".join(lines + explain_what_is_left(record, result_of(folder, record)))

    def write(self) -> None:
        self._folder.write_progress(self._record)

    def _measured(self, metrics: dict[str, Any]) -> None:
        self._folder.append_metrics(metrics)
        self._record.note_step(metrics["step"])
        if "val_loss" in metrics:
            events.emit(Validated(metrics))
            if metrics["step"] == 0:
                self._start_bar()  # So that the time left isn't judged by that validation.
        elif self._advance is not None:
            self._advance(metrics["step"], f"loss {metrics['loss']:.4f}")

    def _start_bar(self) -> None:
        self.bar.close()
        bar = events.progress("step", self._record.schedule.steps, self._record.last_step)
        self._advance = self.bar.enter_context(bar)

    def _deliver(self, progress: Progress, *, last: bool) -> None:
        """After a fall back to an earlier step, the result stays until the run has got as far."""
        folder, record = self._folder, self._record
        result, held, best = result_of(folder, record), record.best, Best.of(progress)
        worse = best.val_loss - held.val_loss if held else 0
        if held and worse > 0 and progress.step < held.step and not last:
            return
        if held and result.exists() and worse > SAME_LOSS:
            events.warn(
                f"The steps that were taken again did not reach the loss of step {held.step}, "
                f"{held.val_loss:.4f}. Its weights are now {folder.set_aside(result)}."
            )
        elif result.exists() and not (
            _stamps(result) == self._delivered or is_as_delivered(folder, record)
        ):
            events.warn(
                f"{result} is not as training left it. It is now {folder.set_aside(result)}."
            )
        deliver(folder, record, best)
        self._delivered = _stamps(result)


def _warn_of_experts(setup: Setup) -> None:
    if 0 < setup.quantized_parameters < (experts := setup.expert_parameters):
        text = (
            f"NF4 has left the fused experts as they are, which are {experts / setup.base_parameters:.0%} "
            "of this model. If memory is short, shard them: parallel.engine=fsdp."
        )
        events.emit(SetupWarned(text))


def _stamps(folder: Path) -> dict[Path, int]:
    """Spares reading a large model again to see that nobody has touched it."""
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*")}
