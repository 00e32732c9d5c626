"""Every rank holds the whole model."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainers.batching.batches import Batch
from trainers.engines.base import Engine, Loss, Optimizer
from trainers.engines.torch_optimizer import TorchOptimizer
from trainers.job import ModelSpec, OptimizerSpec
from trainers.modeling.forward import Scores
from trainers.modeling.loading import load_model
from trainers.modeling.precision import in_half


class DdpEngine(Engine):
    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        self.model = load_model(
            model, self.dtype, self.ranks.device, unquantized=unquantized, masters=self.full
        )

    def optimizer(self, trained: Sequence[nn.Parameter], spec: OptimizerSpec) -> Optimizer:
        return DdpOptimizer(self, trained, spec)


class DdpOptimizer(TorchOptimizer):
    def __init__(
        self, engine: Engine, trained: Sequence[nn.Parameter], spec: OptimizerSpec
    ) -> None:
        super().__init__(engine, trained, spec)
        model, dp = engine.model, engine.ranks.dp
        if engine.full:
            self._hooks.enter_context(in_half(model, list(model.parameters()), engine.dtype))
        self._replica: DistributedDataParallel | None = None
        if dp.size > 1:
            self._replica = DistributedDataParallel(
                model,
                process_group=dp.group,
                # The ranks read the same files and draw from the same seed.
                init_sync=False,
                forward_sync_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def accumulate(self, batch: Batch, loss: Loss, *, last: bool) -> Scores:
        if self._replica is None:
            return self._backward(self._engine.model, batch, loss)
        with nullcontext() if last else self._replica.no_sync():
            return self._backward(self._replica, batch, loss)

    def close(self) -> None:
        super().close()
        self._replica = None
