"""Starts a Ray Train worker group that serves our jobs. Only this uses Ray Train's private names."""

import os
import tempfile
from typing import Any

import ray

from orchestrator.pool.messages import GroupShape

SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # The driver watches for drains itself, which spares every start one more process.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def host_group(exchange: Any, shape: GroupShape) -> None:
    """Returns when the group has ended."""
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import (
        PlacementGroupCleanerCallback,
    )
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from orchestrator.pool.serving import SharedGpus, serve

    class Lean(DataParallelTrainer):
        """Without two helpers that each slow the start: our workers map their tokens, and the driver
        removes the placement group."""

        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [
                one
                for one in callbacks
                if not isinstance(one, DatasetsCallback | PlacementGroupCleanerCallback)
            ]

    # Ray Train wants a folder, though nothing of ours passes through it.
    with tempfile.TemporaryDirectory(dir=ray.get_runtime_context().get_temp_dir()) as storage:
        Lean(
            serve,
            train_loop_config={"exchange": exchange, "shape": shape},
            backend_config=SharedGpus(),
            scaling_config=ScalingConfig(
                num_workers=shape.workers,
                use_gpu="GPU" in shape.resources,
                resources_per_worker=shape.resources,
                label_selector=[{"ray.io/node-id": node} for node in shape.nodes],
            ),
            # Ray Train would start preempted workers again, pinned to the node that has gone.
            run_config=RunConfig(
                storage_path=storage, failure_config=FailureConfig(max_preemption_failures=0)
            ),
        ).fit()
