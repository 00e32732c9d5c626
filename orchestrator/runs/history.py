"""The record's list of attempts: how each ended, and what the restarts have cost."""

import time
import uuid
from typing import Any

from orchestrator.runs.record import now

Metrics = list[dict[str, Any]]


class History:
    def __init__(self, record: dict[str, Any]) -> None:
        self._record = record
        self._began = time.monotonic()

    @property
    def current(self) -> dict[str, Any]:
        attempt: dict[str, Any] = self._record["attempts"][-1]
        return attempt

    def begin(self) -> None:
        record, self._began = self._record, time.monotonic()
        for earlier in record["attempts"]:
            if earlier["status"] == "running":
                earlier |= {"status": "killed", "cause": "The driver was killed."}
        record["attempts"].append(
            {
                "id": uuid.uuid4().hex[:12],
                "started": now(),
                "status": "running",
                "cause": None,
                "workers": None,
                "from_step": record["last_step"],
                "to_step": record["last_step"],
                "steps_lost": 0,
                "seconds": 0.0,
                "parallel": record["config"]["parallel"],
            }
        )

    def resume(self, step: int, before: Metrics) -> None:
        """`before` is the curve as the last attempt left it."""
        self._record["last_step"] = self.current["from_step"] = step
        lost = [line for line in before if line["step"] > step and "loss" in line]
        if earlier := next((a for a in self._record["attempts"][-2::-1] if a["workers"]), None):
            # A killed driver last wrote its record at a checkpoint.
            unrecorded = [line for line in before if line["step"] > earlier["to_step"]]
            earlier["seconds"] += _seconds(unrecorded)
            earlier["to_step"] = max([earlier["to_step"], *(line["step"] for line in unrecorded)])
            earlier["steps_lost"] += len(lost)

    def end(self, status: str, cause: str | None) -> None:
        self.current.update(status=status, cause=cause, ended=now())

    def update(self, metrics: Metrics) -> None:
        """Useful time is that of the steps and validations in the curve as it stands."""
        record = self._record
        self.current["to_step"] = record["last_step"]
        self.current["seconds"] = round(time.monotonic() - self._began, 3)
        spent = sum(attempt["seconds"] for attempt in record["attempts"])
        record["steps_lost"] = sum(attempt["steps_lost"] for attempt in record["attempts"])
        record["useful_share"] = min(1.0, _seconds(metrics) / spent) if spent else 0.0


def _seconds(metrics: Metrics) -> float:
    return float(sum(line.get("step_seconds", 0) + line.get("val_seconds", 0) for line in metrics))
