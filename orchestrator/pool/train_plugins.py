"""The backend and the callback that we give Ray Train."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.train import UserCallback
from ray.train.backend import Backend, BackendConfig

from orchestrator.pool.messages import GroupEnded


class _SharedGpus(Backend):
    # NCCL must see a node's other GPUs to use the links between them.
    share_cuda_visible_devices = True


@dataclass
class OwnProcessGroup(BackendConfig):
    """Leaves the process group to `rendezvous`.

    TorchConfig's would listen on every interface, and a worker that so much as receives one imports
    torch before `env` is set.
    """

    backend: str = "raysft"
    """TorchTrainer only asks that there be one."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class FailureRelay(UserCallback):
    """Tells the driver at once that a worker has died. `fit` raises only after all has been tidied."""

    def __init__(self, exchange: Any) -> None:
        self._exchange = exchange

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        causes = "\n".join(f"Rank {rank}: {error}" for rank, error in worker_exceptions.items())
        with suppress(RayError):
            ray.get(self._exchange.post.remote([GroupEnded(causes)]))
