"""To add a tracker, write a `Tracker` in a new file here, give it a line in `TRACKERS`, and give
its key to config/tracking_section.py. `make docs` then lists the key."""

from orchestrator.tracking.trackers.base import Tracker
from orchestrator.tracking.trackers.mlflow import MLflow
from orchestrator.tracking.trackers.swanlab import SwanLab
from orchestrator.tracking.trackers.tensorboard import TensorBoard
from orchestrator.tracking.trackers.wandb import WeightsAndBiases

TRACKERS: dict[str, type[Tracker]] = {
    "swanlab": SwanLab,
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}
"""By the key of the `tracking` section that turns each on."""
