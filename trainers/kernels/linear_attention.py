"""The GPU kernels of linear attention and its kin, which come in packages of their own.

transformers takes such a kernel whenever its package can be imported, even for tensors on the CPU,
and otherwise runs a slow loop. It has no public way to choose, or to ask which it took.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

# Those of the extra `linear-attention`, by import name.
IN_OUR_EXTRA = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}


@dataclass(frozen=True)
class _Choice:
    """A function of a model's source file that is either a package's kernel or torch code."""

    source: ModuleType
    name: str
    package: str
    torch_code: Callable[..., Any]
    has_kernel: bool


def keep_kernels_off_the_cpu(model: nn.Module) -> None:
    """For the whole process, and by each call's tensors, so models on a GPU keep their kernels."""
    for choice in _choices(model):
        if choice.has_kernel:
            kernel, code = getattr(choice.source, choice.name), choice.torch_code
            known = set(inspect.signature(code).parameters)
            setattr(choice.source, choice.name, partial(_by_device, kernel, code, known))


def runs_kernel(function: Callable[..., Any], tensor: torch.Tensor) -> bool:
    """Of a function of a model that has been through `keep_kernels_off_the_cpu`."""
    return not tensor.is_cpu and getattr(function, "func", None) is _by_device


def missing_kernels(model: nn.Module) -> str | None:
    """What to tell a user who runs this model on a GPU, if this process lacks any."""
    packages = sorted({choice.package for choice in _choices(model) if not choice.has_kernel})
    if not packages:
        return None
    causes = ", and ".join(f"{IN_OUR_EXTRA.get(name, name)} {_why_not(name)}" for name in packages)
    wanted = {"'.[linear-attention]'" if name in IN_OUR_EXTRA else name for name in packages}
    return (
        "This model's linear attention runs in plain torch, which is slower and takes more memory: "
        f"{causes}. On every worker, run this in raysft's folder: "
        f"pip install --no-build-isolation {' '.join(sorted(wanted))}"
    )


def _why_not(package: str) -> str:
    try:
        importlib.import_module(package)
    except Exception as error:  # As transformers does: an extension can fail in any way.
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        return "is not installed" if absent else f"fails to load ({error})"
    return "has no kernel for it that loads"


def _by_device(
    kernel: Callable[..., Any],
    torch_code: Callable[..., Any],
    known: set[str],
    *inputs: Any,
    **options: Any,
) -> Any:
    tensor = next(each for each in (*inputs, *options.values()) if isinstance(each, torch.Tensor))
    if not tensor.is_cpu:
        return kernel(*inputs, **options)
    return torch_code(*inputs, **{key: value for key, value in options.items() if key in known})


def _choices(model: nn.Module) -> Iterator[_Choice]:
    for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
        if source is None:
            continue
        for name, function in list(vars(source).items()):
            # Where the `kernels` package is installed, it wraps each in a module.
            if isinstance(function, nn.Module):
                function = _closure(type(function).forward).get("func")
            if "is_new_implementation" in (seen := _closure(function)):
                kernel = seen["is_new_implementation"]
                yield _Choice(source, name, seen["package"], seen["torch_function"], kernel)


def _closure(function: Any) -> dict[str, Any]:
    closed = inspect.isfunction(function) and function.__closure__
    return dict(inspect.getclosurevars(function).nonlocals) if closed else {}
