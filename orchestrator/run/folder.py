"""The run folder. One driver writes it; workers write only into that driver's staging folder."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orchestrator.errors import InputError
from orchestrator.run.files import (
    link_or_copy_folder,
    publish_folder,
    remove_folder,
    sync,
    write_atomically,
    write_json,
)
from orchestrator.run.names import (
    METRICS_FILE,
    RECORD_FILE,
    SWEEP_FILE,
)
from orchestrator.terminal import Terminal
from trainers import checkpoint_state
from trainers.checkpoint_state import WEIGHTS_FOLDER, CheckpointState, file_sizes

RECORD_FORMAT, SWEEP_FORMAT = 1, 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / RECORD_FILE
        self.sweep_file = path / SWEEP_FILE
        self.marker = self.record_file
        """A folder that holds files but not this one is not ours to write."""
        self.metrics_file = path / METRICS_FILE
        self.tokenizer = path / "tokenizer"
        self._checkpoints = path / "checkpoints"
        # A name of its own, so that a dead driver's workers cannot write into ours.
        self.staging = path / ".staging" / uuid.uuid4().hex[:12]

    def read_record(self) -> dict[str, Any] | None:
        return self.read_versioned(self.record_file, RECORD_FORMAT)

    @staticmethod
    def read_versioned(file: Path, newest_format: int) -> dict[str, Any] | None:
        try:
            record = json.loads(file.read_text(encoding="utf-8"))
            stored_format = int(record["format"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{file} is not a run's record. Choose another name or output."
            ) from None
        if stored_format > newest_format:
            raise InputError(f"{file} was written by a newer raysft. Upgrade to open it.")
        return dict(record)

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.record_file, record)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock dies with its process, so a dead driver never blocks the next."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.marker.exists() and any(self.path.glob("[!.]*")):
                raise InputError(
                    f"{self.path} holds files and is not a run. Choose another name or output."
                )
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another raysft is working in {self.path}. Wait for it, or choose another name."
            ) from None
        except OSError as error:
            raise InputError(f"output: cannot write to {self.path} ({error.strerror}).") from None
        try:
            shutil.rmtree(self.staging.parent, ignore_errors=True)
            self.staging.mkdir(parents=True)
            yield
        finally:
            shutil.rmtree(self.staging.parent, ignore_errors=True)
            lock.release()

    def renew_staging(self) -> None:
        """Workers that were given up for lost may still write into the old one."""
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging = self.staging.with_name(uuid.uuid4().hex[:12])
        self.staging.mkdir(parents=True)

    def tokens(self, split: str) -> Path:
        return self.path / "tokens" / f"{split}.arrow"

    def result(self, *, full: bool) -> Path:
        return self.path / ("model" if full else "adapter")

    def read_metrics(self) -> list[dict[str, Any]]:
        """A line that a kill cut short is left out."""
        text = self.metrics_file.read_text(errors="replace") if self.metrics_file.exists() else ""
        lines = []
        for line in text.splitlines():
            try:
                lines.append(json.loads(line))
            except ValueError:
                continue
        return lines

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06}"

    def checkpoint_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._checkpoints.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def last_saved_step(self) -> int:
        """0 also if the disk does not answer."""
        with suppress(OSError):
            return max(self.checkpoint_steps(), default=0)
        return 0

    def publish_checkpoint(self, draft: Path, step: int, keep: int) -> CheckpointState:
        """Metrics reach the disk first, so a checkpoint never stands without its curve."""
        sync(self.metrics_file)
        publish_folder(draft, self.checkpoint(step), self.staging)
        state = CheckpointState.read(self.checkpoint(step))
        for old in self.checkpoint_steps()[:-keep]:
            if old != state.progress.best_step:
                remove_folder(self.checkpoint(old), self.staging)
        return state

    def rewind(self, terminal: Terminal) -> CheckpointState | None:
        """Goes back to the newest whole checkpoint whose best step is whole too; None is the start."""
        steps = self.checkpoint_steps()
        state = None
        for step in reversed(steps):
            state = self._whole_state(step)
            if state is not None and self._whole_state(state.progress.best_step or 0) is not None:
                break
            state = None
            # Set aside, not deleted: the fault may be the mount's, and the files may be wanted.
            aside = self._checkpoints / f"damaged-{step:06}-{self.staging.name}"
            self.checkpoint(step).rename(aside)
            terminal.warn(
                f"The checkpoint of step {step}, or its best step's, is damaged. It is now {aside}."
            )
        last = -1 if state is None else state.progress.step
        kept = [json.dumps(line) + "\n" for line in self.read_metrics() if line["step"] <= last]
        write_atomically(self.metrics_file, "".join(kept))
        return state

    def forget_start(self) -> None:
        """For a run that never took a step: all it holds is made again."""
        for folder in (self._checkpoints, self.tokens("train").parent, self.tokenizer):
            shutil.rmtree(folder, ignore_errors=True)
        for full in (True, False):
            shutil.rmtree(self.result(full=full), ignore_errors=True)

    def drop_checkpoints(self) -> None:
        """For a run that will not go on. Its result stays."""
        shutil.rmtree(self._checkpoints, ignore_errors=True)

    def _whole_state(self, step: int) -> CheckpointState | None:
        folder = self.checkpoint(step)
        try:
            stored = json.loads((folder / checkpoint_state.STATE_FILE).read_text())
            if stored["format"] > checkpoint_state.FORMAT:
                raise InputError(f"{folder} was written by a newer raysft. Upgrade to resume it.")
            state = CheckpointState.read(folder)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return state if state.file_sizes.items() <= file_sizes(folder).items() else None

    def deliver(self, step: int, *, full: bool) -> None:
        """Makes that step's weights, with the tokenizer and template, the run's result."""
        draft = self.staging / "result"
        for source in (self.checkpoint(step) / WEIGHTS_FOLDER, self.tokenizer):
            link_or_copy_folder(source, draft)
        publish_folder(draft, self.result(full=full), self.staging)
