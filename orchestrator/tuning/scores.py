"""Reads a trial's standing from its folder."""

import numpy as np

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.row_losses import read_row_losses
from orchestrator.tuning.racing import WORST_LOSS, Score


def score_at(folder: RunFolder, step: int, *, by_ranking: bool = False) -> Score:
    """By the best of its validations up to that step, and of the sample that was scored there."""
    lines = (line for line in folder.read_metrics(step) if line["step"] > 0)
    curve = {line["step"]: line for line in lines if "val_loss" in line}
    sample, weights = read_row_losses(folder, step, at_rung=True)
    if step in curve and not len(sample):
        best = min(curve, key=lambda at: curve[at]["val_loss"])
        loss = 1 - curve[best]["val_reward_accuracy"] if by_ranking else curve[best]["val_loss"]
        return Score(loss, read_row_losses(folder, best)[0], complete=True)
    earlier = (read_row_losses(folder, at)[0, : len(sample)] for at in curve)
    sample = np.nan_to_num(sample, nan=WORST_LOSS, posinf=WORST_LOSS)
    rows = min([sample, *(rows for rows in earlier if len(rows) == len(sample))], key=np.sum)
    return Score(
        float(rows.sum() / weights.sum()) if len(rows) else WORST_LOSS, rows, complete=False
    )
