"""What a tracker gets of a run folder: its name and config, and numbers by step."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.environment import without_secrets
from orchestrator.config.keys import flattened
from orchestrator.config.redaction import scrubbed
from orchestrator.runs.names import METRICS_FILE, RECORD_FILE
from orchestrator.runs.record import Record

Scalars = dict[str, float]
SPEED = ("step_seconds", "tokens", "labelled_tokens", "tokens_per_second")


def numbers(values: Mapping[str, Any], prefix: str = "") -> Scalars:
    return {
        prefix + name: float(value)
        for name, value in values.items()
        if type(value) in (int, float) and math.isfinite(value)
    }


def scalars_of(line: Mapping[str, Any]) -> Scalars:
    """A line of metrics.jsonl, under names that sort it into the trackers' sections."""
    values = numbers(line)
    del values["step"]
    if values.get("step_seconds") and "tokens" in values:
        values["tokens_per_second"] = values["tokens"] / values["step_seconds"]

    def tracked_name(name: str) -> str:
        if name.startswith("val_"):
            return f"validation/{name.removeprefix('val_')}"
        return f"{'speed' if name in SPEED else 'memory' if 'memory' in name else 'train'}/{name}"

    return {tracked_name(name): value for name, value in values.items()}


class Feed:
    """Reads only, and may do so at any moment of the driver's work."""

    record: Record
    """There is one once the feed has had news."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.has_news = folder, False
        self._metrics = folder / METRICS_FILE
        self._stamps: list[tuple[int, int]] = []
        self.rewind()

    def look(self) -> None:
        record_file, stamps = self.folder / RECORD_FILE, []
        with suppress(FileNotFoundError):
            for status in map(Path.stat, (record_file, self._metrics)):
                stamps.append((status.st_mtime_ns, status.st_size))
        if stamps != self._stamps and (record := Record.read(record_file)) and record.attempts:
            self.record, self.has_news, self._stamps = record, True, stamps

    def rewind(self) -> None:
        self._offset, self._last_text, self._reached = 0, b"", (-1, False)

    def news(self) -> Iterator[tuple[int, Scalars]]:
        """Each step and each validation once, also where a resume has cut the file back."""
        self.has_news = False
        with suppress(FileNotFoundError), self._metrics.open("rb") as file:
            file.seek(self._offset - len(self._last_text))
            if file.read(len(self._last_text)) != self._last_text:
                self._offset, self._last_text = file.seek(0), b""
            for text in file:
                if not text.endswith(b"\n"):
                    return
                self._offset, self._last_text = self._offset + len(text), text
                try:
                    line = json.loads(text)
                except ValueError:
                    continue
                if (place := (line["step"], "val_loss" in line)) > self._reached:
                    self._reached = place
                    yield line["step"], scalars_of(line)

    @property
    def running(self) -> bool:
        return self.record.status == "running"

    @property
    def group(self) -> str | None:
        return self.record.trial.sweep if self.record.trial else None

    @property
    def name(self) -> str:
        trial = self.record.trial
        return f"{trial.sweep}-{trial.number:03}" if trial else self.record.name

    @property
    def id(self) -> str:
        """The same after a resume or a move, and another for a new run of the same name."""
        return hashlib.sha256(self.record.attempts[0].id.encode()).hexdigest()[:21]

    @property
    def config(self) -> dict[str, Any]:
        """Without `env`, also where a sweep searches it."""
        config = without_secrets(self.record.config.stored)
        return flattened({key: value for key, value in config.items() if key != "env"})

    @property
    def error(self) -> str:
        error = self.record.error
        return str(scrubbed(error.message, self.record.config.env)) if error else ""

    def summary(self) -> tuple[int, Scalars]:
        """At the last step taken."""
        record = self.record
        values = numbers(dict(record.best or {}), "best/")
        values |= numbers(dict(record.performance), "summary/")
        blind = record.blind_test
        for test, scores in (("blind_test", blind), ("regression", blind and blind.regression)):
            if scores:
                values |= numbers({"rows": scores.rows, "seen_rows": scores.seen_rows}, f"{test}/")
                gains = {name: gain.gain for name, gain in scores.gain.items()}
                values |= numbers(gains, f"{test}/gain/")
                values |= numbers(scores.base, f"{test}/base/")
                values |= numbers(scores.adapter, f"{test}/adapter/")
        return record.last_step, values
