"""A rank's training metrics, for Ray's Prometheus endpoint. Setting one waits for nothing."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from ray.util.metrics import Gauge

# Ray puts `ray_` before it.
PREFIX = "raysft_"
GAUGES = {
    "step": "The last step taken.",
    "loss": "That step's loss.",
    "grad_norm": "Its gradient's norm.",
    "lr": "Its learning rate.",
    "token_accuracy": "Its share of labelled tokens that were predicted.",
    "tokens": "Its tokens, over all ranks.",
    "step_seconds": "Its wall time, which is the slowest rank's on all.",
    "val_loss": "The last validation's loss.",
    "rank_compute_seconds": "This rank's time in forward passes, without waiting for the others.",
    "rank_tokens": "The positions that this rank computed.",
    "rank_peak_memory_bytes": "This rank's peak: tensors on a GPU, the process on a CPU.",
}


class Gauges:
    def __init__(self, rank: int, gpu: str) -> None:
        """`gpu` is the card's number on its node, as DCGM labels it."""
        self._labels = {"rank": str(rank), "gpu": gpu}
        self._gauges = {
            name: Gauge(PREFIX + name, description, ("run", *self._labels))
            for name, description in GAUGES.items()
        }

    def publish(self, run: str, metrics: Mapping[str, Any]) -> None:
        # Ray takes only ASCII in a label.
        run = run if run.isascii() else quote(run, errors="surrogateescape")
        for name in metrics.keys() & self._gauges.keys():
            self._gauges[name].set(float(metrics[name]), {"run": run, **self._labels})
