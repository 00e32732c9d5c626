"""Writes a training job's events into the run folder as they arrive, and shows them."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.runs.checkpoints import publish_checkpoint
from orchestrator.runs.delivery import deliver, is_as_delivered, result_of
from orchestrator.runs.events import Validated, WorkersReady
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.parts import Best, Setup
from orchestrator.runs.record import Record
from trainers.events import Event, Measured, Notice, Ready, Saved
from trainers.schedule import Progress

# Steps that are taken again give the same loss within this.
SAME_LOSS = 1e-4


class Recorder:
    def __init__(
        self, config: Config, folder: RunFolder, record: Record, warnings: list[str]
    ) -> None:
        self._config, self._folder, self._record = config, folder, record
        self._warnings, self._bar = warnings, ExitStack()
        self._advance: events.Advance | None = None
        self._progress: Progress | None = None
        self._delivered: object = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            (events.warn if event.warning else events.say)(event.text)
        elif isinstance(event, Ready):
            assert self._record.plan is not None
            setup = Setup(**event.setup, recompute=self._record.plan.recompute)
            self._record.setup = setup
            events.emit(WorkersReady(self._record))
            _warn_of_experts(setup)
            self._start_bar()
            self.write()
        elif isinstance(event, Measured):
            self._measured(event.metrics)
        elif isinstance(event, Saved):
            keep = self._config.train.keep_checkpoints
            self._progress = progress = publish_checkpoint(
                self._folder, event.folder, keep
            ).progress
            if progress.best_step == event.step or Best.of(progress) != self._record.best:
                self._deliver(progress, last=False)
            self.write()

    def _measured(self, metrics: dict[str, Any]) -> None:
        self._folder.append_metrics(metrics)
        self._record.last_step = metrics["step"]
        if "val_loss" in metrics:
            events.emit(Validated(metrics))
            if metrics["step"] == 0:
                self._start_bar()  # So that the time left isn't judged by that validation.
        elif self._advance is not None:
            self._advance(metrics["step"], f"loss {metrics['loss']:.4f}")

    def _start_bar(self) -> None:
        self.close_bar()
        bar = events.progress("step", self._record.schedule.steps, self._record.last_step)
        self._advance = self._bar.enter_context(bar)

    def close_bar(self) -> None:
        self._bar.close()

    def resume(self, progress: Progress | None) -> None:
        self._progress = progress
        if progress and Best.of(progress) != self._record.best:
            self._deliver(progress, last=False)

    def end_training(self) -> None:
        if self._progress and Best.of(self._progress) != self._record.best:
            self._deliver(self._progress, last=True)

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

    def write(self) -> None:
        self._record.note_progress(self._folder.read_metrics(), self._warnings)
        self._folder.write_record(self._record)


def _warn_of_experts(setup: Setup) -> None:
    if setup.quantized_parameters and (experts := setup.expert_parameters):
        events.warn(
            f"NF4 does not shrink fused experts, which are {experts / setup.base_parameters:.0%} "
            "of this model. If memory is short, shard them: parallel.engine=fsdp."
        )


def _stamps(folder: Path) -> dict[Path, int]:
    """Spares reading a large model again to see that nobody has touched it."""
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*")}
