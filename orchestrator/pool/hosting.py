"""Starts a Ray Train worker group that serves our jobs. Only this uses Ray Train's private names.

Each of Ray Train's helpers is a process that costs the start seconds, and we need none: workers map
their tokens and report to the exchange, and the driver asks for nodes, watches for drains and gives
nodes back. For the same reason the controller runs in the calling process.
"""

import asyncio
import os
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray

from orchestrator.pool.messages import GroupShape

CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def host_group(exchange: Any, shape: GroupShape) -> None:
    """Returns when the group has ended."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig

    from orchestrator.pool.worker_loop import SharedGpus, serve

    # Ray Train wants a folder, though nothing of ours passes through it.
    with tempfile.TemporaryDirectory(dir=ray.get_runtime_context().get_temp_dir()) as storage:
        _lean_trainer()(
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


def _lean_trainer() -> Any:
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import (
        PlacementGroupCleanerCallback,
    )
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2._internal.execution.worker_group import state, worker_group
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class NodesFound(FixedScalingPolicy):
        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

    class Lean(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unwanted = DatasetsCallback | PlacementGroupCleanerCallback
            return [c for c in super()._create_default_callbacks() if not isinstance(c, unwanted)]

        def _initialize_and_run_controller(self, **parts: Any) -> Any:
            parts["scaling_policy"] = NodesFound(self.scaling_config)
            # Left set, they would be passed on, and no worker could take an idle process.
            with mock.patch.dict(os.environ, CONTROLLER_SETTINGS | os.environ):
                controller = TrainController(**parts)
            no_actor = SimpleNamespace(remote=lambda **_: "none")
            with (
                mock.patch.object(
                    worker_group.SynchronizationActor, "options", lambda **_: no_actor
                ),
                mock.patch.object(state, "_shutdown_sync_actor"),
            ):
                asyncio.run(controller.run())
            return controller.get_result()

    return Lean
