"""Every rank holds the whole model."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainers.batching.batches import Batch
from trainers.engines.base import Objective
from trainers.engines.torch_engine import TorchEngine
from trainers.job import ModelSpec, OptimizerSpec
from trainers.modeling.forward import Scores
from trainers.modeling.loading import load_model
from trainers.modeling.precision import in_half


class DdpEngine(TorchEngine):
    _replica: DistributedDataParallel | None = None

    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        self.model = load_model(
            model, self.dtype, self.ranks.device, unquantized=unquantized, masters=self.full
        )

    def start(self, trained: Sequence[nn.Parameter], optimizer: OptimizerSpec) -> None:
        super().start(trained, optimizer)
        if self.full:
            weights = list(self.model.parameters())
            self._hooks.enter_context(in_half(self.model, weights, self.dtype))
        if self.ranks.size > 1:
            self._replica = DistributedDataParallel(
                self.model,
                # The ranks read the same files and draw from the same seed.
                init_sync=False,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def accumulate(self, batch: Batch, objective: Objective, *, last: bool) -> Scores:
        if self._replica is None:
            return self._backward(self.model, batch, objective)
        with nullcontext() if last else self._replica.no_sync():
            return self._backward(self._replica, batch, objective)

    def finish(self) -> None:
        super().finish()
        self._replica = None
