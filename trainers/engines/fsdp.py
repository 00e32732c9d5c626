"""FSDP2. It shards the base; an adapter is added afterwards and stays whole on every rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainers.batching.batches import Batch
from trainers.engines.base import Engine, Loss, Optimizer
from trainers.engines.torch_optimizer import TorchOptimizer
from trainers.events import WorkerError
from trainers.job import ModelSpec, OptimizerSpec
from trainers.modeling.forward import Scores
from trainers.modeling.loading import load_model, replace_parameters, shard_of
from trainers.modeling.module_map import map_modules
from trainers.modeling.precision import float32_parameters, in_float32


class FsdpEngine(Engine):
    lockstep = True

    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        device = self.ranks.device
        mesh, self.costly_passes = self._make_mesh(), self.ranks.dp.size > 1
        self.model = load_model(
            model,
            self.dtype,
            device,
            unquantized=unquantized,
            cut=lambda parameter: _my_rows(parameter.data, mesh).to(device, copy=True),
            masters=self.full,
        )
        shards = {name: shard_of(p) for name, p in self.model.named_parameters()}
        replace_parameters(
            self.model, lambda p: nn.Parameter(p.data.to("meta"), requires_grad=False)
        )
        precision = MixedPrecisionPolicy(
            param_dtype=self.dtype if self.full else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        layers = [self.model.get_submodule(name) for name in map_modules(self.model).layers]
        for module in [*layers, self.model]:
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)

        if self.full:  # A parameter that only some ranks used must still be reduced by all.
            self.model.set_reduce_scatter_unused_params(True)

        names = {parameter: name for name, parameter in self.model.named_parameters()}

        def filled(empty: Any) -> nn.Parameter:
            tensor = DTensor.from_local(
                shards.pop(names[empty]),
                empty.device_mesh,
                empty.placements,
                shape=empty.shape,
                stride=empty.stride(),
            )
            return nn.Parameter(tensor, requires_grad=False)

        # FSDP takes up the new parameters, padding them where it must, at the first forward.
        replace_parameters(self.model, filled)

    def _make_mesh(self) -> DeviceMesh:
        ranks = self.ranks
        if self.spec.hybrid and len(sizes := set(ranks.gather(ranks.local_size))) > 1:
            raise WorkerError(
                f"parallel.hybrid needs equally many workers on each node, but the nodes hold "
                f"{sorted(sizes)}. Choose a number of workers that fills them evenly, or turn it off."
            )
        return ranks.sharding_mesh(within_nodes=self.spec.hybrid)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        held = tensor.detach()
        return held.full_tensor() if isinstance(held, DTensor) else held

    def optimizer(self, trained: Sequence[nn.Parameter], spec: OptimizerSpec) -> Optimizer:
        return FsdpOptimizer(self, trained, spec)


class FsdpOptimizer(TorchOptimizer):
    def __init__(
        self, engine: Engine, trained: Sequence[nn.Parameter], spec: OptimizerSpec
    ) -> None:
        super().__init__(engine, trained, spec)
        self._copies: dict[nn.Parameter, torch.Tensor] = {}
        if engine.full:  # A layer is then gathered in one dtype.
            self._copies = {p: self.read(p).clone() for p in float32_parameters(engine.model)}
            self._hooks.enter_context(in_float32(engine.model, self._copies))

    def step(self, lr: float) -> float:
        norm = super().step(lr)
        self._refresh(self._copies)
        return norm

    def accumulate(self, batch: Batch, loss: Loss, *, last: bool) -> Scores:
        root: Any = self._engine.model
        root.set_requires_all_reduce(last)
        scores = self._backward(root, batch, loss)
        if last and not self._engine.full and self._engine.ranks.dp.size > 1:
            self._average_adapter_gradients()
        return scores

    def _average_adapter_gradients(self) -> None:
        dp = self._engine.ranks.dp
        pieces = [
            (torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self._trained
        ]
        average = dp.sum(torch.cat(pieces)).div_(dp.size)
        for parameter, piece in zip(
            self._trained, average.split(list(map(len, pieces))), strict=True
        ):
            parameter.grad = piece.view_as(parameter)

    def _assign(self, held: torch.Tensor, value: torch.Tensor) -> None:
        if isinstance(held, DTensor):
            value, held = _my_rows(value, held.device_mesh), held.to_local()
        held.copy_(value)


def _my_rows(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    rows = -(-len(tensor) // mesh.shape[-1])
    first = rows * mesh.get_local_rank("dp_shard")
    return tensor[first : first + rows]
