"""row_losses/: a trial's loss on each validation row, by which trials are compared in pairs."""

import json
from pathlib import Path

import numpy as np

from orchestrator.files.atomic import write_atomically
from orchestrator.runs.folder import RunFolder
from trainers.events import RowLosses


def read_row_losses(folder: RunFolder, step: int, at_rung: bool = False) -> np.ndarray:
    """Two lines, the losses and the weights, for as many rows of `validation_order` as were scored."""
    try:
        stored = json.loads(_file(folder, step, at_rung).read_bytes())
        return np.array([stored["losses"], stored["weights"]], dtype=float).reshape(2, -1)
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # They can be scored again.
        return np.empty((2, 0))


def add_row_losses(folder: RunFolder, scored: RowLosses) -> None:
    losses, weights = read_row_losses(folder, scored.step, scored.at_rung)[
        :, : scored.first
    ].tolist()
    (file := _file(folder, scored.step, scored.at_rung)).parent.mkdir(exist_ok=True)
    whole = {"losses": losses + scored.losses, "weights": weights + scored.weights}
    write_atomically(file, json.dumps(whole))


def _file(folder: RunFolder, step: int, at_rung: bool) -> Path:
    return folder.path / "row_losses" / f"{'rung' if at_rung else 'validation'}-{step}.json"
