"""Gives a model's code each weight in the dtype that transformers would load it in.

Autocast would round the products that a model does in float32, such as a router's. So there is none:
where an engine holds a weight in another dtype, the module gets a stand-in while it is called.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

# On a module, the names of its float32 parameters. It outlives sharding and PEFT's copies.
FLOAT32_NAMES = "_raysft_float32"

Slot = tuple[nn.Module, str]
StandIn = Callable[[nn.Module, str], torch.Tensor]


def float32_names(shapes: PreTrainedModel, dtype: torch.dtype) -> set[str]:
    """The parameters and buffers that stay float32, of a model that was built in a half `dtype`."""
    if dtype == torch.float32:
        return set()
    listed = [pattern.replace("*", ".*") for pattern in shapes._get_dtype_plan(dtype)]
    return {
        name
        for tensors in (shapes.named_parameters, shapes.named_buffers)
        for name, tensor in tensors(remove_duplicate=False)
        if tensor.dtype == torch.float32 or any(re.search(pattern, name) for pattern in listed)
    }


def mark_float32(model: nn.Module, names: Collection[str]) -> None:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in names and parameter.is_floating_point():
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            vars(module).setdefault(FLOAT32_NAMES, []).append(leaf)
            if leaf == "weight" and (type(module) is nn.Linear or "Norm" in type(module).__name__):
                module.forward = partial(_in_float32, module)


def float32_parameters(model: nn.Module) -> dict[nn.Parameter, list[Slot]]:
    """Those that `mark_float32` marked, whatever dtype they are held in."""
    found: dict[nn.Parameter, list[Slot]] = {}
    for module in model.modules():
        for name in vars(module).get(FLOAT32_NAMES, ()):
            found.setdefault(_held(module, name), []).append((module, name))
    return found


def in_half(model: nn.Module, masters: Collection[nn.Parameter], dtype: torch.dtype) -> ExitStack:
    """Until the result is closed, the model computes with these float32 weights cast to `dtype`."""
    cast = set() if dtype == torch.float32 else set(masters) - set(float32_parameters(model))
    slots = {
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in cast
    }
    return _standing_in(
        model, slots, lambda module, name: vars(module).get(name, _held(module, name)).to(dtype)
    )


def in_float32(model: nn.Module, copies: Mapping[nn.Parameter, torch.Tensor]) -> ExitStack:
    """Until the result is closed, the model computes with float32 copies of what the engine rounds.

    Gradients still go to the weights. After a step, the engine must bring the copies up to date.
    """
    by_slot = {slot: copies[p] for p, slots in float32_parameters(model).items() for slot in slots}

    def stand_in(module: nn.Module, name: str) -> torch.Tensor:
        held, copy = _held(module, name), by_slot[module, name]
        gathered = held.shape == copy.shape
        return _Unrounded.apply(held, copy) if held.requires_grad and gathered else copy

    return _standing_in(model, by_slot, stand_in)


class _Unrounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _held: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream, None


def _in_float32(module: nn.Module, inputs: torch.Tensor, *others: Any, **options: Any) -> Any:
    """DeepSeek V4 hands its float32 norms' results to half layers, which fails in plain transformers."""
    return type(module).forward(module, inputs.float(), *others, **options).to(inputs.dtype)


def _held(module: nn.Module, name: str) -> Any:
    """Indexing would make ZeRO-3 gather it."""
    return module._parameters.get(name)


def _standing_in(model: nn.Module, slots: Collection[Slot], stand_in: StandIn) -> ExitStack:
    """For the call of a whole layer, since code reads the weights of modules that it never calls."""
    layers: dict[nn.Module, list[Slot]] = {}
    others: dict[nn.Module, list[Slot]] = {}
    for path, module in model.named_modules():
        if own := [(module, name) for name in module._parameters if (module, name) in slots]:
            if in_layer := re.match(r".*?\.\d+(?=\.|$)", path):
                layers.setdefault(model.get_submodule(in_layer[0]), []).extend(own)
            else:
                for caller in {model, module}:
                    others.setdefault(caller, []).extend(own)
    undo = ExitStack()
    # Inside all hooks: ZeRO-3 reduces a layer's gradients before those of its hooks arrive.
    for layer, own in layers.items():
        _shadow(layer, "forward", _shown(own, stand_in)(layer.forward), undo)
    # By hooks, as the step replaces the forward of the model and of its head.
    for caller, own in others.items():
        _around_calls(caller, partial(_shown, own, stand_in), undo)
    return undo


def _around_calls(
    module: nn.Module, context: Callable[[], AbstractContextManager[None]], undo: ExitStack
) -> None:
    call = ExitStack()
    undo.enter_context(module.register_forward_pre_hook(lambda *_: call.enter_context(context())))
    undo.enter_context(module.register_forward_hook(lambda *_: call.close(), always_call=True))


@contextmanager
def _shown(slots: list[Slot], stand_in: StandIn) -> Iterator[None]:
    with ExitStack() as undo:
        for module, name in slots:
            _shadow(module, name, stand_in(module, name), undo)
        yield


def _shadow(module: nn.Module, name: str, value: object, undo: ExitStack) -> None:
    """An attribute comes before the parameter of its name, and engines look only at parameters."""
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.update, {name: attributes[name]})
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value
