"""DeepSpeed ZeRO-1, 2 and 3."""

import math
import os
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero_state
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from torch import nn

from trainers.batching.batches import Batch
from trainers.distributed.ranks import Ranks
from trainers.engines.base import (
    MOMENTS,
    Engine,
    Loss,
    Moment,
    Optimizer,
    adamw,
    set_adam_steps,
    set_rate,
)
from trainers.engines.deepspeed_config import Sizes, deepspeed_config
from trainers.events import WorkerError
from trainers.job import EngineSpec, ModelSpec, OptimizerSpec
from trainers.modeling.forward import Scores
from trainers.modeling.loading import load_model, replace_parameters, shard_of, skeleton
from trainers.modeling.module_map import map_modules
from trainers.modeling.precision import float32_parameters, in_float32
from trainers.storage.model_files import folder_with_weights


class DeepSpeedEngine(Engine):
    lockstep = True

    def __init__(self, spec: EngineSpec, ranks: Ranks, dtype: torch.dtype, *, full: bool) -> None:
        super().__init__(spec, ranks, dtype, full=full)
        self.sharded = spec.zero == 3
        exchanges = ranks.size > 1 and (self.sharded or (spec.zero == 2 and full))
        self.costly_passes = exchanges or spec.offload_parameters is not None
        self.copies: dict[nn.Parameter, torch.Tensor] = {}
        """Whole and in float32, of the weights that must stay so: DeepSpeed holds all in one dtype."""
        if dtype not in deepspeed.get_accelerator().supported_dtypes():
            raise WorkerError(f"DeepSpeed has no {dtype} on this device. Set model.dtype=auto.")
        # On CPU this op would be compiled at the first start, for minutes; gloo does its work.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if spec.nvme_path:
            # Its extension is built with the ninja that was installed beside Python.
            os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        deepspeed.init_distributed(torch.distributed.get_backend(), dist_init_required=False)

    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        load = partial(load_model, model, self.dtype, self.ranks.device, unquantized=unquantized)
        if not self.sharded:
            self.model = load(packs=not self.full)
            return
        first: Any = None
        shapes = skeleton(folder_with_weights(model), model.trust_remote_code)

        def partition(_name: str, loaded: nn.Parameter) -> torch.Tensor:
            nonlocal first
            parameter = nn.Parameter(
                loaded.data.to(self.ranks.device, self.dtype, copy=True), requires_grad=False
            )
            if loaded.dtype != self.dtype:
                self.copies[parameter] = loaded.data.to(self.ranks.device, copy=True)
            if first is None:
                first = parameter
                deepspeed.zero.Init(
                    module=nn.ParameterList([parameter]),
                    config_dict_or_path=self.config(Sizes.of(shapes, []), None),
                    dtype=self.dtype,
                )
            else:
                first.convert_to_zero_parameters([parameter])
            return parameter

        self.model = load(cut=partition, packs=False)  # It shards only floats.
        replace_parameters(self.model, shard_of)  # type: ignore[arg-type]
        # Gathered whole: within a layer, ranks may call different modules, or none of an expert's.
        for name in map_modules(self.model).layers:
            zero_state.set_z3_leaf_module(self.model.get_submodule(name), True)

    def config(self, sizes: Sizes, max_grad_norm: float | None) -> dict[str, Any]:
        return deepspeed_config(self.spec, self.dtype, self.ranks.device, sizes, max_grad_norm)

    def read(self, tensor: Any) -> torch.Tensor:
        value: torch.Tensor
        if tensor.requires_grad:
            value = zero_state.safe_get_full_fp32_param(tensor)
        elif tensor in self.copies:
            value = self.copies[tensor].clone()
        else:
            with deepspeed.zero.GatheredParameters([tensor]):
                value = tensor.detach().clone()
        return value

    def optimizer(self, trained: Sequence[nn.Parameter], spec: OptimizerSpec) -> Optimizer:
        return DeepSpeedOptimizer(self, trained, spec)

    def frozen(self, cleanup: ExitStack) -> Callable[..., Scores]:
        if not self.sharded:
            return self.model
        self.start(cleanup, [], None, None)
        cleanup.enter_context(in_float32(self.model, self.copies))

        def call(*inputs: Any) -> Scores:
            # Not through DeepSpeed's engine, which would look for gradients of its own to reduce.
            with self.without_pinning_weights():
                return Scores(*self.model(*inputs))

        return call

    def start(
        self,
        cleanup: ExitStack,
        trained: Sequence[nn.Parameter],
        adam: torch.optim.AdamW | None,
        max_grad_norm: float | None,
    ) -> Any:
        """Gives DeepSpeed's own engine, which takes over the model's hooks until `cleanup`."""
        if self.sharded:
            # A leaf's gradients are reduced when its input's arrive, so that must have some.
            embeddings = self.model.get_input_embeddings()
            cleanup.enter_context(
                embeddings.register_forward_hook(lambda _m, _in, out: out.requires_grad_())
            )
        attributes = [(module, set(vars(module))) for module in self.model.modules()]
        # ZeRO-1's optimizer for bfloat16 prints the memory in use, over and over.
        with redirect_stdout(None) if self.spec.zero == 1 else nullcontext():
            zero, *_ = deepspeed.initialize(
                model=self.model,
                optimizer=adam,
                config=self.config(Sizes.of(self.model, trained), max_grad_norm),
                dist_init_required=False,
            )
        cleanup.callback(self._stop, zero, attributes)
        return zero

    def _stop(self, zero: Any, attributes: list[tuple[nn.Module, set[str]]]) -> None:
        if self.sharded:
            zero.empty_partition_cache()
        zero.destroy()
        # That leaves backward hooks that are bound to the old engine, and the next would reuse them.
        for module, names in attributes:
            for name in set(vars(module)) - names:
                del vars(module)[name]
            module._parameters = dict(module._parameters.items())
        for parameter in self.model.parameters():
            vars(parameter).pop("ds_z3_leaf_module", None)
        FWD_MODULE_STACK.clear()  # What is left there would keep the shards beside the next model.

    def without_pinning_weights(self) -> AbstractContextManager[Any]:
        """A view of a gathered weight, saved for backward, would keep all of it in memory."""

        def pack(tensor: torch.Tensor) -> Any:
            base = tensor._base
            if base is None or not hasattr(base, "ds_id"):
                return tensor if hasattr(tensor, "ds_id") else tensor.detach()
            return (
                base,
                tensor.shape,
                tensor.stride(),
                tensor.storage_offset() - base.storage_offset(),
            )

        def unpack(packed: Any) -> torch.Tensor:
            if isinstance(packed, torch.Tensor):
                return packed
            weight, shape, stride, offset = packed
            view: torch.Tensor = weight.data.as_strided(
                shape, stride, weight.storage_offset() + offset
            )
            return view

        return (
            torch.autograd.graph.saved_tensors_hooks(pack, unpack)
            if self.sharded
            else nullcontext()
        )


class DeepSpeedOptimizer(Optimizer):
    def __init__(
        self, engine: DeepSpeedEngine, trained: Sequence[nn.Parameter], spec: OptimizerSpec
    ) -> None:
        self._engine, self._model, self._dtype = engine, engine.model, engine.dtype
        self._sharded, self._copies, self._hooks = engine.sharded, engine.copies, ExitStack()
        unrounded = self._round_weights()
        # Apart, as they are read after each step, and reading from NVMe takes a whole group.
        self._adam: Any = adamw(trained, spec, apart=self._copies)
        self._zero = engine.start(self._hooks, trained, self._adam, spec.max_grad_norm)
        if not self._sharded:
            _create_state(self._adam)
        for parameter in trained:
            if parameter in unrounded:
                self.write(parameter, unrounded[parameter])
        self._hooks.enter_context(in_float32(self._model, self._copies))

    def _round_weights(self) -> dict[nn.Parameter, torch.Tensor]:
        """Until `close`. Gives the values of all that are rounded, an adapter's among them."""
        unrounded = {
            parameter: parameter.data
            for parameter in self._model.parameters()
            if parameter.dtype == torch.float32 != self._dtype
        }
        for parameter, value in unrounded.items():
            parameter.data = value.to(self._dtype)
        for parameter in float32_parameters(self._model):
            if parameter in unrounded:
                self._copies[parameter] = unrounded[parameter]
                self._hooks.callback(self._take_back, parameter)
        return unrounded | self._copies

    def _take_back(self, parameter: nn.Parameter) -> None:
        parameter.data = self._copies.pop(parameter)

    def accumulate(self, batch: Batch, loss: Loss, *, last: bool) -> Scores:
        self._zero.set_gradient_accumulation_boundary(last)
        with self._engine.without_pinning_weights():
            scores = Scores(*self._zero(batch))
        self._zero.backward(loss(scores), scale_wrt_gas=False)
        if not last:
            self._zero.step()  # Only counts the batch.
        return scores

    def step(self, lr: float) -> float:
        set_rate(self._zero.optimizer, lr)
        if self._dtype == torch.float16:
            # It raises when it overflows at the smallest scale; the loop reports that better.
            self._zero.optimizer.loss_scaler.raise_error_at_min_scale = False
        # ZeRO-1 in bfloat16 would clip without the gradients that only other ranks contributed.
        for used in getattr(self._zero.optimizer, "fp32_groups_has_gradients", ()):
            used[:] = [True] * len(used)
        self._zero.step()
        self._refresh(self._copies)
        norm = self._zero.get_global_grad_norm()
        # DeepSpeed writes -1 for a norm that isn't finite.
        return float(norm) if self._zero.was_step_applied() and norm >= 0 else math.nan

    def read(self, parameter: nn.Parameter, moment: Moment | None = None) -> torch.Tensor:
        if moment is None:
            return self._engine.read(parameter)
        value: torch.Tensor = zero_state.safe_get_full_optimizer_state(parameter, moment)
        return value

    def write(
        self, parameter: nn.Parameter, value: torch.Tensor, moment: Moment | None = None
    ) -> None:
        value = value.to(self._engine.ranks.device, torch.float32)
        if self._sharded:
            # DeepSpeed's whole-tensor setters fail on sizes that the ranks don't divide.
            sharded: Any = parameter
            size = sharded.ds_tensor.ds_numel
            piece = value.flatten()[size * self._engine.ranks.rank :][:size]
            value = F.pad(piece, (0, size - len(piece)))
        scope = "local" if self._sharded else "full"
        if moment is None:
            getattr(zero_state, f"safe_set_{scope}_fp32_param")(parameter, value)
        else:
            getattr(zero_state, f"safe_set_{scope}_optimizer_state")(parameter, value, moment)

    def set_step_count(self, steps: int) -> None:
        set_adam_steps(self._adam, steps)

    @property
    def loss_scale(self) -> float:
        scaled = self._dtype == torch.float16
        return float(self._zero.optimizer.loss_scaler.cur_scale) if scaled else 1.0

    def set_loss_scale(self, scale: float) -> None:
        if self._dtype == torch.float16:
            self._zero.optimizer.loss_scaler.cur_scale = scale

    def close(self) -> None:
        self._hooks.close()
        self._zero = self._adam = None


def _create_state(adam: torch.optim.AdamW) -> None:
    """ZeRO-1 and 2 look for every group's moments as soon as the first group has stepped."""
    for group in adam.param_groups:
        for partition in group["params"]:
            moments = {moment: torch.zeros_like(partition) for moment in MOMENTS}
            adam.state[partition] = {"step": torch.zeros((), device=partition.device), **moments}
