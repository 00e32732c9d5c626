"""Writes a training job's events into the run folder as they arrive, and shows them."""

from contextlib import ExitStack
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.run.display import show_setup, show_validation
from orchestrator.run.folder import RunFolder
from orchestrator.run.history import History
from orchestrator.run.record import speed
from orchestrator.terminal import Advance, Terminal
from trainers.events import Event, Measured, Notice, Ready, Saved
from trainers.schedule import Progress


class Journal:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        record: dict[str, Any],
        history: History,
        terminal: Terminal,
    ) -> None:
        self._config, self._folder, self._record, self._terminal = config, folder, record, terminal
        self._history, self._bar = history, ExitStack()
        self._advance: Advance | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            (self._terminal.warn if event.warning else self._terminal.say)(event.text)
        elif isinstance(event, Ready):
            self._record["setup"] = {**event.setup, "recompute": self._record["plan"]["recompute"]}
            show_setup(self._record, self._terminal)
            self._start_bar()
            self.write()
        elif isinstance(event, Measured):
            self._measured(event.metrics)
        elif isinstance(event, Saved):
            keep = self._config.train.keep_checkpoints
            progress = self._folder.publish_checkpoint(event.folder, event.step, keep).progress
            if progress.best_step == event.step:
                self.deliver_best(progress)
            self.write()

    def _measured(self, metrics: dict[str, Any]) -> None:
        self._folder.append_metrics(metrics)
        self._record["last_step"] = metrics["step"]
        if "val_loss" in metrics:
            show_validation(metrics, self._terminal)
            if metrics["step"] == 0:
                self._start_bar()  # So that the time left isn't judged by that validation.
        elif self._advance is not None:
            self._advance(metrics["step"], f"loss {metrics['loss']:.4f}")

    def _start_bar(self) -> None:
        self.close_bar()
        bar = self._terminal.progress(
            "step", self._record["schedule"]["steps"], self._record["last_step"]
        )
        self._advance = self._bar.enter_context(bar)

    def close_bar(self) -> None:
        self._bar.close()

    def deliver_best(self, progress: Progress) -> None:
        assert progress.best_step is not None
        self._folder.deliver(progress.best_step, full=self._config.lora is None)
        self._record["best"] = {"step": progress.best_step, "val_loss": progress.best_val_loss}

    def write(self) -> None:
        record = self._record
        record["warnings"] = list(dict.fromkeys(record["warnings"] + self._terminal.warnings))
        record["performance"] |= speed(metrics := self._folder.read_metrics())
        self._history.update(metrics)
        self._folder.write_record(record)
