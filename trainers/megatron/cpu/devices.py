"""Makes the CPU answer to the name of CUDA."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._device import _device_constructors

CPU = torch.device("cpu")
FACTORIES = (
    "arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros", "zeros_like",
)  # fmt: skip


class _Immediate:
    """A stream or an event. On the CPU, work is done by the time that it is queued."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "_Immediate"]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Immediate


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _here(value: Any) -> Any:
    return CPU if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if "device" in options:
            options["device"] = _here(options["device"])
        options.pop("pin_memory", None)
        return function(*map(_here, arguments), **options)

    return call


def redirect_cuda() -> None:
    # `with torch.device(...)` must learn the real factories before they are wrapped.
    _device_constructors()
    random_state = {
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        "manual_seed": torch.default_generator.manual_seed,
    }
    replacements: dict[Any, dict[str, Any]] = {
        torch: {name: _redirected(getattr(torch, name)) for name in FACTORIES},
        torch.Tensor: {
            "to": _redirected(torch.Tensor.to),
            "cuda": lambda tensor, *_, **__: tensor,
            "record_stream": _nothing,
            "type": _claiming_cuda(torch.Tensor.type),
        },
        torch.cuda: {
            **random_state,
            **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Immediate),
            "current_device": lambda: CPU,
            "stream": nullcontext,
            "synchronize": _nothing,
        },
        torch.cuda.random: random_state,
        torch.cuda.nvtx: {"range_push": _nothing, "range_pop": _nothing},
        dist: {
            "all_to_all_single": _with_listed_sizes(dist.all_to_all_single),
            "all_gather": _gather_unequal,
            "reduce_scatter": _scatter_unequal,
        },
    }
    for owner, attributes in replacements.items():
        for name, replacement in attributes.items():
            setattr(owner, name, replacement)
    # TorchScript knows the factories by identity, and would try to compile the wrappers.
    for name in FACTORIES:
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")


def _claiming_cuda(type_of: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's optimizers tell precisions apart by names such as torch.cuda.FloatTensor."""

    def call(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        answer = type_of(tensor, *arguments, **options)
        answerer = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(answer, str) and answerer.startswith("megatron.core.optimizer"):
            return f"torch.cuda.{answer.removeprefix('torch.')}"
        return answer

    return call


def _with_listed_sizes(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron turns its split sizes from tensors into numbers only when they are on a GPU."""

    def call(*arguments: Any, **options: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if isinstance(options.get(name), torch.Tensor):
                options[name] = options[name].tolist()
        return all_to_all(*arguments, **options)

    return call


def _gather_unequal(outputs: list[torch.Tensor], mine: torch.Tensor, group: Any = None) -> None:
    """NCCL takes tensors of unequal size here, and gloo does not."""
    outputs[dist.get_rank(group)].copy_(mine)
    for source, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=source)


def _scatter_unequal(mine: torch.Tensor, inputs: list[torch.Tensor], group: Any = None) -> None:
    summed = torch.cat(inputs)
    dist.all_reduce(summed, group=group)
    mine.copy_(summed.split([len(part) for part in inputs])[dist.get_rank(group)])
