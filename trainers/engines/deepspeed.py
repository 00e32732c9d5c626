"""DeepSpeed ZeRO-1, 2 and 3."""

import math
import os
import sysconfig
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero_state
from torch import nn

from trainers.anatomy import anatomy_of
from trainers.batches import Batch
from trainers.engines.base import (
    FIRST_LOSS_SCALE,
    LOSS_SCALE_WINDOW,
    MOMENTS,
    Engine,
    Moment,
    Objective,
    adamw,
    set_adam_steps,
)
from trainers.events import WorkerError
from trainers.forward import Scores
from trainers.job import DEEPSPEED_BUCKET, EngineSpec, ModelSpec, OptimizerSpec
from trainers.loading import load_model, replace_parameters, shard_of
from trainers.ranks import Ranks


class DeepSpeedEngine(Engine):
    lockstep = True

    def __init__(self, spec: EngineSpec, ranks: Ranks, dtype: torch.dtype, *, full: bool) -> None:
        super().__init__(spec, ranks, dtype, full=full)
        self._sharded = spec.zero == 3
        self._engine: Any = None
        if dtype not in deepspeed.get_accelerator().supported_dtypes():
            raise WorkerError(f"DeepSpeed has no {dtype} on this device. Set model.dtype=auto.")
        # On CPU this op would be compiled at the first start, for minutes; gloo does its work.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if (
            spec.nvme_path
        ):  # Its extension is built with the ninja that was installed beside Python.
            os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        deepspeed.init_distributed(torch.distributed.get_backend(), dist_init_required=False)

    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        first: Any = None

        def partition(loaded: nn.Parameter) -> torch.Tensor:
            nonlocal first
            parameter = nn.Parameter(
                loaded.data.to(self.ranks.device, copy=True), requires_grad=False
            )
            if first is None:
                first = parameter
                deepspeed.zero.Init(
                    module=nn.ParameterList([parameter]),
                    config_dict_or_path=self._config(DEEPSPEED_BUCKET, None),
                    dtype=self.dtype,
                )
            else:
                first.convert_to_zero_parameters([parameter])
            return parameter

        cut = partition if self._sharded else None
        self.model = load_model(
            model, self.dtype, self.ranks.device, unquantized=unquantized, cut=cut
        )
        if self._sharded:
            replace_parameters(self.model, shard_of)  # type: ignore[arg-type]
            # Gathered whole: within a layer, ranks may call different modules, or none of an expert's.
            for name in anatomy_of(self.model).layers:
                zero_state.set_z3_leaf_module(self.model.get_submodule(name), True)

    def _config(self, trained_elements: int, max_grad_norm: float | None) -> dict[str, Any]:
        spec = self.spec
        width = self.model.config.get_text_config().hidden_size if hasattr(self, "model") else 4096
        bucket = min(DEEPSPEED_BUCKET, max(trained_elements // 4, 1024))
        zero: dict[str, Any] = {"stage": spec.zero, "reduce_bucket_size": bucket}
        if self._sharded:
            # On CPU the cores that would overlap a prefetch are the ones computing.
            zero["stage3_prefetch_bucket_size"] = (
                0 if self.ranks.device.type == "cpu" else width * width
            )
            zero["stage3_param_persistence_threshold"] = 10 * width
            # Otherwise up to a billion parameters stay gathered from forward to backward.
            zero["stage3_max_reuse_distance"] = 0
        else:
            zero["allgather_bucket_size"] = bucket
        offloads = {
            "offload_optimizer": spec.offload_optimizer,
            "offload_param": spec.offload_parameters,
        }
        for key, target in offloads.items():
            if target:
                zero[key] = {"device": target, "pin_memory": self.ranks.device.type != "cpu"}
            if target == "nvme":
                zero[key]["nvme_path"] = str(spec.nvme_path)
        tunable = {
            "zero_optimization": zero,
            "fp16": {
                "initial_scale_power": int(math.log2(FIRST_LOSS_SCALE)),
                "loss_scale_window": LOSS_SCALE_WINDOW,
                "hysteresis": 1,
            },
        }
        ours = {
            # The loop decides where a step ends, and weighs each batch by its labelled tokens.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": max_grad_norm or 0.0,
            "fp16": {"enabled": self.dtype == torch.float16},
            "bf16": {"enabled": self.dtype == torch.bfloat16},
            # torch's fused AdamW runs on the CPU too, and needs no compiler.
            "zero_force_ds_cpu_optimizer": False,
        }
        return _merged(_merged(tunable, spec.deepspeed_options), ours)

    def start(self, trained: Sequence[nn.Parameter], optimizer: OptimizerSpec | None) -> None:
        if optimizer is None and not self._sharded:
            return
        for parameter in self.model.parameters():
            if parameter.dtype == torch.float32 and not hasattr(parameter, "ds_id"):
                parameter.data = parameter.data.to(self.dtype)
        self._hooks = ExitStack()
        if self._sharded:
            # A leaf's gradients are reduced when its input's arrive, so that must have some.
            embeddings = self.model.get_input_embeddings()
            self._hooks.enter_context(
                embeddings.register_forward_hook(lambda _m, _in, out: out.requires_grad_())
            )
        elements = sum(getattr(p, "ds_numel", p.numel()) for p in trained)
        self._adam = None if optimizer is None else adamw(trained, optimizer)
        self._attributes = [(module, set(vars(module))) for module in self.model.modules()]
        self._engine, *_ = deepspeed.initialize(
            model=self.model,
            optimizer=self._adam,
            config=self._config(elements, optimizer.max_grad_norm if optimizer else None),
            dist_init_required=False,
        )
        if self._adam is not None and not self._sharded:
            _create_state(self._adam)

    def accumulate(self, batch: Batch, objective: Objective, *, last: bool) -> Scores:
        self._engine.set_gradient_accumulation_boundary(last)
        with self._without_pinning_weights():
            scores = Scores(*self._engine(batch))
        self._engine.backward(objective(scores), scale_wrt_gas=False)
        if not last:
            self._engine.step()  # Only counts the batch.
        return scores

    def _without_pinning_weights(self) -> AbstractContextManager[Any]:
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
            if self._sharded
            else nullcontext()
        )

    def step(self, lr: float) -> float:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        if self.dtype == torch.float16:
            # It raises when it overflows at the smallest scale; the loop reports that better.
            self._engine.optimizer.loss_scaler.raise_error_at_min_scale = False
        self._engine.step()
        norm = self._engine.get_global_grad_norm()
        # DeepSpeed writes -1 for a norm that isn't finite.
        return float(norm) if self._engine.was_step_applied() and norm >= 0 else math.nan

    def read(self, parameter: nn.Parameter, moment: Moment | None = None) -> torch.Tensor:
        value: torch.Tensor
        if moment is not None:
            value = zero_state.safe_get_full_optimizer_state(parameter, moment)
        elif parameter.requires_grad:
            value = zero_state.safe_get_full_fp32_param(parameter)
        else:
            with deepspeed.zero.GatheredParameters([parameter]):
                value = parameter.detach().clone()
        return value

    def write(
        self, parameter: nn.Parameter, value: torch.Tensor, moment: Moment | None = None
    ) -> None:
        value = value.to(self.ranks.device, torch.float32)
        if self._sharded:
            # DeepSpeed's whole-tensor setters fail on sizes that the ranks don't divide.
            sharded: Any = parameter
            size = sharded.ds_tensor.ds_numel
            piece = value.flatten()[size * self.ranks.rank :][:size]
            value = F.pad(piece, (0, size - len(piece)))
        scope = "local" if self._sharded else "full"
        if moment is None:
            getattr(zero_state, f"safe_set_{scope}_fp32_param")(parameter, value)
        else:
            getattr(zero_state, f"safe_set_{scope}_optimizer_state")(parameter, value, moment)

    def set_step_count(self, steps: int) -> None:
        assert self._adam is not None
        set_adam_steps(self._adam, steps)

    @property
    def loss_scale(self) -> float:
        scaled = self.dtype == torch.float16
        return float(self._engine.optimizer.loss_scaler.cur_scale) if scaled else 1.0

    def set_loss_scale(self, scale: float) -> None:
        if self.dtype == torch.float16:
            self._engine.optimizer.loss_scaler.cur_scale = scale

    def finish(self) -> None:
        if self._engine is not None:
            if self._sharded:
                self._engine.empty_partition_cache()
            self._engine.destroy()
            self._hooks.close()
            self._remove_leftovers()
        self._engine = self._adam = None

    def _remove_leftovers(self) -> None:
        """`destroy` leaves backward hooks that are bound to the old engine, and the next reuses them."""
        for module, attributes in self._attributes:
            for name in set(vars(module)) - attributes:
                del vars(module)[name]
            module._parameters = dict(module._parameters.items())
        for parameter in self.model.parameters():
            vars(parameter).pop("ds_z3_leaf_module", None)
        self._attributes = []


def _create_state(adam: torch.optim.AdamW) -> None:
    """ZeRO-1 and 2 look for every group's moments as soon as the first group has stepped."""
    for group in adam.param_groups:
        for partition in group["params"]:
            moments = {moment: torch.zeros_like(partition) for moment in MOMENTS}
            adam.state[partition] = {"step": torch.zeros((), device=partition.device), **moments}


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged
