"""FSDP2. It shards the base; an adapter is added afterwards and stays whole on every rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainers.batching.batches import Batch
from trainers.engines.base import Objective
from trainers.engines.torch_engine import TorchEngine
from trainers.events import WorkerError
from trainers.job import ModelSpec, OptimizerSpec
from trainers.modeling.forward import Scores
from trainers.modeling.loading import load_model, replace_parameters, shard_of
from trainers.modeling.module_map import anatomy_of
from trainers.modeling.precision import float32_parameters, in_float32


class FsdpEngine(TorchEngine):
    lockstep = True

    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        device = self.ranks.device
        self._mesh, self.costly_passes = self._make_mesh(), self.ranks.size > 1
        self.model = load_model(
            model,
            self.dtype,
            device,
            unquantized=unquantized,
            cut=lambda parameter: self._my_rows(parameter.data).to(device, copy=True),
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
        layers = [self.model.get_submodule(name) for name in anatomy_of(self.model).layers]
        for module in [*layers, self.model]:
            fully_shard(module, mesh=self._mesh, mp_policy=precision, reshard_after_forward=True)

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
        if not self.spec.hybrid:
            return init_device_mesh(ranks.device.type, (ranks.size,), mesh_dim_names=("shard",))
        if len(sizes := set(ranks.gather(ranks.local_size))) > 1:
            raise WorkerError(
                f"parallel.hybrid needs equally many workers on each node, but the nodes hold "
                f"{sorted(sizes)}. Choose a number of workers that fills them evenly, or turn it off."
            )
        shape = (ranks.size // ranks.local_size, ranks.local_size)
        return init_device_mesh(ranks.device.type, shape, mesh_dim_names=("replicate", "shard"))

    def _my_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = -(-len(tensor) // self._mesh.shape[-1])
        first = rows * self._mesh.get_local_rank("shard")
        return tensor[first : first + rows]

    def start(self, trained: Sequence[nn.Parameter], optimizer: OptimizerSpec) -> None:
        super().start(trained, optimizer)
        self._copies: dict[nn.Parameter, torch.Tensor] = {}
        if self.full:  # A layer is then gathered in one dtype.
            self._copies = {p: self.read(p).clone() for p in float32_parameters(self.model)}
            self._hooks.enter_context(in_float32(self.model, self._copies))

    def step(self, lr: float) -> float:
        norm = super().step(lr)
        self._refresh(self._copies)
        return norm

    def accumulate(self, batch: Batch, objective: Objective, *, last: bool) -> Scores:
        root: Any = self.model
        root.set_requires_all_reduce(last)
        scores = self._backward(root, batch, objective)
        if last and not self.full and self.ranks.size > 1:
            self._average_adapter_gradients()
        return scores

    def _average_adapter_gradients(self) -> None:
        pieces = [
            (torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self._trained
        ]
        average = self.ranks.sum(torch.cat(pieces)).div_(self.ranks.size)
        for parameter, piece in zip(
            self._trained, average.split(list(map(len, pieces))), strict=True
        ):
            parameter.grad = piece.view_as(parameter)

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _assign(self, held: torch.Tensor, value: torch.Tensor) -> None:
        if isinstance(held, DTensor):
            held, value = held.to_local(), self._my_rows(value)
        held.copy_(value)
