"""`raysft runs`: the runs and sweeps under an output. It only reads."""

import fcntl
import json
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.misshapen import MISSHAPEN
from orchestrator.runs.names import (
    MARKERS,
    SWEEP_FILE,
)
from orchestrator.runs.scores import is_of_trial, leaked_rows, main_metric

FIELDS = (
    "started", "model", "last_step", "planned_steps", "trial_count", "best", "blind_score",
    "seen_rows",
)  # fmt: skip


def list_runs(output: Path) -> list[dict[str, Any]]:
    """Oldest first. One that cannot be read is listed as such, and does not hide the others."""
    try:
        folders = [output] if _is_run(output) else sorted(filter(_is_run, output.iterdir()))
    except OSError as error:
        raise InputError(
            f"{output}: {error.strerror}. Name the folder that the config calls `output`."
        ) from None
    runs = []
    for folder in folders:
        path = folder.absolute()
        name = path.resolve().name if folder == output else path.name
        run: dict[str, Any] = {"name": name, "path": str(path), "status": "unreadable"}
        run |= dict.fromkeys(FIELDS)
        try:
            found = _describe(folder)
            if found["status"] == "running" and not _has_driver(folder):
                found = _describe(folder)  # It may have ended well between the two looks.
                found["status"] = found["status"].replace("running", "killed")
            runs.append(run | found)
        except (InputError, OSError, *MISSHAPEN) as error:
            newer = isinstance(error, InputError) and "newer" in str(error)
            events.warn(str(error) if newer else f"{folder} has no record that can be read.")
            runs.append(run)
    return sorted(runs, key=lambda run: run["started"] or "~")


def _is_run(folder: Path) -> bool:
    try:
        return any((folder / name).is_file() for name in MARKERS)
    except PermissionError:  # Such as lost+found.
        return False


def _describe(folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if record := RunFolder(folder).read_record():
        found = {
            "status": str(record["status"]),
            "started": next((str(attempt["started"]) for attempt in record["attempts"]), None),
            "model": str(record["model"]["path"]),
            "last_step": int(record["last_step"]),
            "planned_steps": int(record["schedule"]["steps"]),
            "best": _best(best["step"], best["val_loss"]) if (best := record["best"]) else None,
            "blind_score": _headline(record),
            "seen_rows": _seen_rows(record),
        }
    if (folder / SWEEP_FILE).exists():
        sweep = json.loads((folder / SWEEP_FILE).read_text(encoding="utf-8"))
        found |= {"status": str(sweep["status"]), "trial_count": len(sweep["trials"])}
        losses = [trial.get("best_val_loss") for trial in sweep["trials"]]
        if record and (leader := sweep.get("best")) and not is_of_trial(record, leader):
            found |= {"best": None, "blind_score": None, "seen_rows": None}
        if not found.get("best") and (known := [loss for loss in losses if loss is not None]):
            found["best"] = _best(None, min(known))
    return found


def _best(step: int | None, loss: float) -> dict[str, Any]:
    return {"step": step, "val_loss": float(loss)}


def _headline(record: dict[str, Any]) -> dict[str, Any] | None:
    if not (scores := record["blind_test"]) or (name := main_metric(scores)) is None:
        return None
    found = {"metric": name, **{side: float(scores[side][name]) for side in ("base", "adapter")}}
    return found | ({"leaked_rows": leaked} if (leaked := leaked_rows(scores, record)) else {})


def _seen_rows(record: dict[str, Any]) -> int | None:
    scores = record["blind_test"] or {}
    return int(scores["seen_rows"]) if "seen_rows" in scores else None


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
