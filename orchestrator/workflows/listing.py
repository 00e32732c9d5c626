"""`raysft runs`: the runs and sweeps under an output. It only reads."""

import fcntl
import os
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.evaluation.metrics import main_metric
from orchestrator.runs.latest_test import latest_test
from orchestrator.runs.names import MARKERS, RECORD_FILE, SWEEP_FILE
from orchestrator.runs.record import Record
from orchestrator.runs.scores import Scores
from orchestrator.runs.sweep import SweepRecord

FIELDS = (
    "started", "model", "last_step", "planned_steps", "trial_count", "best", "blind_score",
    "seen_rows",
)  # fmt: skip


def list_runs(output: Path) -> list[dict[str, Any]]:
    """Oldest first. One that cannot be read is listed as such, and does not hide the others."""
    runs = []
    for folder in run_folders(output):
        path = folder.absolute()
        name = path.resolve().name if folder == output else path.name
        run: dict[str, Any] = {"name": name, "path": str(path), "status": "unreadable"}
        run |= dict.fromkeys(FIELDS)
        try:
            found = _describe(folder)
            if found["status"] == "running" and not _has_driver(folder):
                found = _describe(folder)  # It may have ended well between the two looks.
                if found["status"] == "running":
                    found["status"] = "killed"
            run |= found
        except (InputError, OSError) as error:
            events.warn(str(error))
        runs.append(run)
    return sorted(runs, key=lambda run: run["started"] or "~")


def run_folders(output: Path) -> list[Path]:
    try:
        return [output] if _is_run(output) else sorted(filter(_is_run, output.iterdir()))
    except OSError as error:
        raise InputError(
            f"{output}: {error.strerror}. Name the folder that the config calls `output`."
        ) from None


def _is_run(folder: Path) -> bool:
    """Unlike `Path.is_file`, this does not raise on a folder such as lost+found."""
    return any(os.path.isfile(folder / name) for name in MARKERS)  # noqa: PTH113


def _describe(folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"status": "unreadable"}
    if record := Record.read(folder / RECORD_FILE):
        scores = latest_test(folder, record)
        found = {
            "status": record.status,
            "started": record.attempts[0].started.isoformat() if record.attempts else None,
            "model": record.model.path,
            "last_step": record.last_step,
            "planned_steps": record.schedule.steps,
            "best": record.best and record.best.document(),
            "blind_score": _headline(record, scores),
            "seen_rows": scores and scores.seen_rows,
        }
    if sweep := SweepRecord.read(folder / SWEEP_FILE):
        found |= {"status": sweep.status, "trial_count": len(sweep.trials)}
        losses = [t.best_val_loss for t in sweep.trials if t.best_val_loss is not None]
        if record and sweep.best and not sweep.best.owns(record):
            found |= {"best": None, "blind_score": None, "seen_rows": None}
        if not found.get("best") and losses:
            found["best"] = {"step": None, "val_loss": min(losses)}
    return found


def _headline(record: Record, scores: Scores | None) -> dict[str, Any] | None:
    if not scores or (name := main_metric(scores)) is None:
        return None
    found = {"metric": name, "base": scores.base[name], "adapter": scores.adapter[name]}
    return found | ({"leaked_rows": leaked} if (leaked := record.leaked_rows(scores)) else {})


def _has_driver(folder: Path) -> bool:
    """Looks at `RunFolder.locked`'s lock without needing to write."""
    try:
        with (folder / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return (folder / ".lease").exists()  # A run on an object store.
    except OSError:  # Held; or there is no telling, and the record's word stands.
        return True
    return False
