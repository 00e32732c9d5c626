"""The run folder. One driver writes it; workers write only into that driver's staging folder."""

import json
import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orchestrator.errors import InputError
from orchestrator.runs.names import METRICS_FILE, RECORD_FILE, SWEEP_FILE
from orchestrator.runs.record import Metrics, Record

SET_ASIDE = "set-aside"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / RECORD_FILE
        self.sweep_file = path / SWEEP_FILE
        self.marker = self.record_file
        """A folder that holds files but not this one is not ours to write."""
        self.metrics_file = path / METRICS_FILE
        self.error_log = path / "error.log"
        self.tokenizer = path / "tokenizer"
        self.checkpoints = path / "checkpoints"
        self.start = path / "start"
        """The adapter that training started from."""
        self.reference = path / "tokens" / "reference.txt"
        self._locked = False
        # A name of its own, so that a dead driver's workers cannot write into ours.
        self.staging = path / ".staging" / uuid.uuid4().hex[:12]

    @classmethod
    def of_any_kind(cls, path: Path) -> "RunFolder":
        """A run's folder or a sweep's, to be locked."""
        if (folder := cls(path)).sweep_file.exists():
            folder.marker = folder.sweep_file
        return folder

    def read_record(self) -> Record | None:
        return Record.read(self.record_file)

    def write_record(self, record: Record) -> None:
        record.write(self.record_file)

    def write_progress(self, record: Record) -> None:
        """The record of a run under way, brought up to date with the curve."""
        record.note_progress(self.read_metrics())
        self.write_record(record)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock dies with its process, so a dead driver never blocks the next."""
        if self._locked:
            yield
            return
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
            self._locked = True
            yield
        finally:
            self._locked = False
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

    def read_metrics(self, up_to: float = math.inf) -> Metrics:
        """Up to that step. A line that is damaged, or that a kill cut short, is left out."""
        text = self.metrics_file.read_text(errors="replace") if self.metrics_file.exists() else ""
        lines = []
        for line in text.splitlines():
            with suppress(ValueError, KeyError, TypeError):
                if isinstance((metrics := json.loads(line))["step"], int):
                    lines.append(metrics)
        return [line for line in lines if line["step"] <= up_to]

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06}"

    def checkpoint_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def last_saved_step(self) -> int:
        """0 also if the disk does not answer."""
        with suppress(OSError):
            return max(self.checkpoint_steps(), default=0)
        return 0

    def set_aside(self, path: Path) -> Path:
        """For what is in the way, and may still be wanted."""
        aside = self.path / SET_ASIDE / uuid.uuid4().hex[:8] / path.relative_to(self.path)
        aside.parent.mkdir(parents=True)
        return path.rename(aside)

    def forget_start(self) -> None:
        """For a run that never took a step: all it holds is made again."""
        for folder in (self.checkpoints, self.tokens("train").parent, self.tokenizer, self.start):
            shutil.rmtree(folder, ignore_errors=True)
        for result in filter(Path.exists, (self.result(full=full) for full in (True, False))):
            if (record := self.read_record()) and record.best and record.best.step == 0:
                shutil.rmtree(result, ignore_errors=True)
            else:
                self.set_aside(result)

    def drop_checkpoints(self) -> None:
        """For a run that will not go on. Its result stays."""
        shutil.rmtree(self.checkpoints, ignore_errors=True)
