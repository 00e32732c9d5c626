"""FSDP2. It shards the base, and gathers a layer as it runs. An adapter is whole on every rank.

With `ep`, experts are never gathered. They stay with their owners, as do their adapters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainers.batching.batches import Batch
from trainers.distributed.expert_parallel import expert_mesh, mesh_of_experts
from trainers.distributed.mesh import Axis
from trainers.distributed.shards import from_shards, local, own_range, own_shard, split_dim
from trainers.engines.base import Engine, Loss, Optimizer
from trainers.engines.torch_optimizer import TorchOptimizer
from trainers.events import WorkerError
from trainers.job import ModelSpec, OptimizerSpec
from trainers.modeling.expert_lora import UP_EXPERT_DIM
from trainers.modeling.experts import FACTORED_EXPERTS
from trainers.modeling.forward import Scores
from trainers.modeling.loading import load_model, replace_parameters, shard_of
from trainers.modeling.module_map import is_expert_tensor, map_modules
from trainers.modeling.precision import float32_parameters, in_float32, in_half


class FsdpEngine(Engine):
    lockstep = True

    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        device = self.ranks.device
        if self.spec.cp > 1:
            self.ranks = self.ranks.with_context(self.spec.cp)
        dense, self.costly_passes = self._make_mesh(), self.ranks.dp_cp.size > 1
        routed = expert_mesh(self.ranks, self.spec.ep) if self.spec.ep > 1 else dense

        def mesh_for(name: str) -> DeviceMesh:
            return routed if is_expert_tensor(name) else dense

        self.model = load_model(
            model,
            self.dtype,
            device,
            unquantized=unquantized,
            cut=lambda name, whole: own_shard(whole.data, mesh_for(name)).to(device, copy=True),
            owned=lambda count: own_range(count, routed),
            masters=self.full,
        )
        if routed is not dense:
            self.model.set_experts_implementation(FACTORED_EXPERTS)
        shards = {name: shard_of(p) for name, p in self.model.named_parameters()}
        replace_parameters(
            self.model, lambda p: nn.Parameter(p.data.to("meta"), requires_grad=False)
        )
        self._shard(
            dense, {p for n, p in self.model.named_parameters() if mesh_for(n) is not dense}
        )
        names = {parameter: name for name, parameter in self.model.named_parameters()}

        def filled(empty: nn.Parameter) -> nn.Parameter:
            name = names[empty]
            tensor = from_shards(shards.pop(name), empty.shape, mesh_for(name))
            return nn.Parameter(tensor, requires_grad=False)

        # FSDP takes up the new parameters, padding them where it must, at the first forward.
        replace_parameters(self.model, filled)

    def _shard(self, mesh: DeviceMesh, ignored: set[nn.Parameter]) -> None:
        precision = MixedPrecisionPolicy(
            param_dtype=self.dtype if self.full else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        layers = [self.model.get_submodule(name) for name in map_modules(self.model).layers]
        for module in [*layers, self.model]:
            fully_shard(
                module,
                mesh=mesh,
                mp_policy=precision,
                reshard_after_forward=True,
                ignored_params=ignored,
            )
        if self.full:  # A parameter that only some ranks used must still be reduced by all.
            self.model.set_reduce_scatter_unused_params(True)

    def _make_mesh(self) -> DeviceMesh:
        ranks = self.ranks
        if self.spec.hybrid and len(sizes := set(ranks.gather(ranks.local_size))) > 1:
            raise WorkerError(
                f"parallel.hybrid needs equally many workers on each node, but the nodes hold "
                f"{sorted(sizes)}. Choose a number of workers that fills them evenly, or turn it off."
            )
        return ranks.sharding_mesh(within_nodes=self.spec.hybrid)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(held := tensor.detach(), DTensor):
            return held
        whole = held.full_tensor()
        return whole.flatten(1) if held.placements[-1].is_shard(UP_EXPERT_DIM) else whole

    def optimizer(self, trained: Sequence[nn.Parameter], spec: OptimizerSpec) -> Optimizer:
        return FsdpOptimizer(self, trained, spec)


class FsdpOptimizer(TorchOptimizer):
    def __init__(
        self, engine: Engine, trained: Sequence[nn.Parameter], spec: OptimizerSpec
    ) -> None:
        super().__init__(engine, trained, spec)
        self._copies: dict[nn.Parameter, torch.Tensor] = {}
        self._experts = {p: mesh for p in trained if (mesh := mesh_of_experts(p))}
        if engine.full:
            owned = [p for p in engine.model.parameters() if mesh_of_experts(p)]
            self._hooks.enter_context(in_half(engine.model, owned, engine.dtype))
            # A layer is then gathered in one dtype.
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
        if last and self._engine.ranks.dp_cp.size > 1:
            self._average_expert_gradients()
            if whole := [p for p in self._trained if not isinstance(p, DTensor)]:
                self._average_gradients(whole)
        return scores

    def _average_expert_gradients(self) -> None:
        """An owner has the sum over its whole group already."""
        for parameter, mesh in self._experts.items():
            assert parameter.grad is not None
            copies = Axis.of(mesh.get_group("expert_dp"))
            copies.sum(local(parameter.grad)).div_(self._engine.ranks.dp_cp.size)

    def _average_gradients(self, parameters: list[nn.Parameter]) -> None:
        dp = self._engine.ranks.dp_cp
        pieces = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        average = dp.sum(torch.cat(pieces)).div_(dp.size).split(list(map(len, pieces)))
        for parameter, piece in zip(parameters, average, strict=True):
            parameter.grad = piece.view_as(parameter)

    def _assign(self, held: torch.Tensor, value: torch.Tensor) -> None:
        if isinstance(held, DTensor):
            value = own_shard(value.reshape(held.shape), held.device_mesh, split_dim(held))
        local(held).copy_(value)
