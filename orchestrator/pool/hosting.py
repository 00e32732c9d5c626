"""Runs one worker group with Ray Train, from an actor that outlives the driver by a moment.

Ray Train tidies up only if its controller ends in good order. One that died with the driver would
leave a request with the autoscaler and, on a cluster without a dashboard, an actor. So `fit` is
called by a detached actor. Workers leave when their exchange has gone, and then `fit` returns.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from orchestrator.pool.inventory import NODE_ID, are_alive
from orchestrator.pool.messages import GroupEnded, GroupShape
from orchestrator.pool.stranded import remove_stranded_group

# What the user has set stands.
TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    # The driver watches for drains, and has the workers save before they move.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # The nodes were free a moment ago. If they are not now, the pool should look for others.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
}
# For how long a group that nobody wants may take to end, before the host takes it down with itself.
LINGER_SECONDS = 300


class Host:
    """It needs no call to start or to end: the driver may die at any moment."""

    def __init__(self, exchange: Any, shape: GroupShape) -> None:
        for name, value in TRAIN_SETTINGS.items():
            os.environ.setdefault(name, value)
        self._exchange, self._shape = exchange, shape
        self._myself = ray.get_runtime_context().current_actor
        self._abandoned = exchange.until_killed.remote()
        self._older_groups = set(ray.util.placement_group_table())
        for work in (self._fit, self._outlast_exchange):
            threading.Thread(target=self._end_after, args=[work], daemon=True).start()

    def until_ended(self) -> None:
        """Never returns. The call fails when this actor has gone."""
        threading.Event().wait()

    def _end_after(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            ray.kill(self._myself)

    def _fit(self) -> None:
        cause = None
        try:
            # Ray Train wants a folder, though nothing of ours passes through it.
            with tempfile.TemporaryDirectory(dir=ray.get_runtime_context().get_temp_dir()) as path:
                trainer = _trainer(self._exchange, self._shape, path)
                if not ray.wait([self._abandoned], timeout=0)[0]:
                    trainer.fit()
        except Exception as error:
            cause = str(error)
        with suppress(RayError):
            ray.get(self._exchange.post.remote([GroupEnded(cause)]))

    def _outlast_exchange(self) -> None:
        ray.wait([self._abandoned])
        for _ in range(LINGER_SECONDS):
            if not are_alive(self._shape.nodes):
                remove_stranded_group(self._shape, self._older_groups)
            time.sleep(1)


def _trainer(exchange: Any, shape: GroupShape, storage: str) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from orchestrator.pool.train_plugins import FailureRelay, OwnProcessGroup
    from orchestrator.pool.worker_loop import run_worker

    return TorchTrainer(
        run_worker,
        train_loop_config={"exchange": exchange, "shape": shape},
        torch_config=OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=shape.workers,
            use_gpu="GPU" in shape.resources,
            resources_per_worker=shape.resources,
            label_selector=[{NODE_ID: node} for node in shape.nodes],
        ),
        run_config=RunConfig(
            storage_path=storage,
            callbacks=[FailureRelay(exchange)],
            # The driver restarts groups. Ray Train would pin them to a node that has gone.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    )
