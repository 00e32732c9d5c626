"""Gives the layers that most models repeat fewer passes over memory, and less to keep for backward."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from trainers.kernels.gating import gated
from trainers.kernels.norm import add_and_normalize
from trainers.kernels.rotary import rotate
from trainers.modeling.experts import FUSED_GATE, choose_factored_experts
from trainers.modeling.lora_linear import LoraForward
from trainers.modeling.patching import forward_replaced
from trainers.modeling.recognition import (
    NORMS,
    Block,
    Norm,
    block_of,
    gate_activation,
    mlp_activation,
    norm_of,
    rotates_halves,
)

ROTARY = "apply_rotary_pos_emb"


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[None]:
    norms = {module: norm for module in model.modules() if (norm := norm_of(module))}
    forwards = {module: partial(_normalize, module, norm) for module, norm in norms.items()}
    for module in model.modules():
        if activation := mlp_activation(module):
            forwards[module] = partial(_mlp, module, activation)
        elif block := block_of(module):
            own = [getattr(module, name) for name in NORMS]
            if all(norm in norms for norm in own):
                steps = [partial(_add_and_normalize, norm, norms[norm]) for norm in own]
                forwards[module] = partial(_block, module, block, *steps)
    with ExitStack() as undo:
        for module, forward in forwards.items():
            undo.enter_context(forward_replaced(module, forward))
        if any("has_gate" in vars(module) for module in model.modules()):
            choose_factored_experts(model, undo)
        for experts in (module for module in model.modules() if vars(module).get("has_gate")):
            vars(experts)[FUSED_GATE] = gate_activation(experts)
            undo.callback(vars(experts).pop, FUSED_GATE, None)
        # Attention calls it by its name in the model's source file.
        for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            if plain := getattr(source, ROTARY, None):
                undo.callback(setattr, source, ROTARY, plain)
                setattr(
                    source, ROTARY, partial(_rotate, plain, cache(partial(rotates_halves, plain)))
                )
        yield


def _normalize(module: Any, norm: Norm, hidden_states: torch.Tensor, *gate: torch.Tensor) -> Any:
    if not _fits(module, hidden_states, *gate):
        return type(module).forward(module, hidden_states, *gate)
    normed, _ = add_and_normalize(hidden_states, None, module.weight, norm.epsilon, norm.offset)
    return gated(gate[0], normed, "silu") if gate else normed


def _add_and_normalize(module: Any, norm: Norm, stream: Any, *added: Any) -> tuple[Any, Any]:
    if not _fits(module, stream, *added):
        return module(total := sum(added, stream)), total
    return add_and_normalize(stream, next(iter(added), None), module.weight, *norm[:2])


def _fits(norm: Any, *tensors: torch.Tensor) -> bool:
    weight, shape = norm.weight, tensors[0].shape
    alike = all(tensor.dtype == weight.dtype and tensor.shape == shape for tensor in tensors)
    return alike and weight.shape == shape[-1:]


def _mlp(mlp: Any, activation: str, hidden_states: torch.Tensor) -> torch.Tensor:
    if hasattr(mlp, "gate_up_proj"):
        gate, up = mlp.gate_up_proj(hidden_states).chunk(2, -1)
    else:
        gate, up = mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)
    if isinstance(adapted := mlp.down_proj.forward, LoraForward):
        return adapted.after_gate(gate, up, activation)
    return mlp.down_proj(gated(gate, up, activation))


def _block(
    layer: Any,
    block: Block,
    first: Any,
    second: Any,
    hidden_states: Any,
    *more: Any,
    **options: Any,
) -> torch.Tensor:
    if more or options.get("past_key_values") is not None:
        return type(layer).forward(layer, hidden_states, *more, **options)
    normed, stream = first(hidden_states)
    options = {name: value for name, value in options.items() if name not in block.withheld}
    mixed = getattr(layer, block.mixer)(hidden_states=normed, **options)
    normed, stream = second(stream, mixed[0] if isinstance(mixed, tuple) else mixed)
    return stream + layer.mlp(normed)


def _rotate(
    plain: Callable[..., Any], agrees: Callable[[int, int], bool], *inputs: Any, **options: Any
) -> Any:
    if not options and [getattr(each, "ndim", 0) for each in inputs] == [4, 4, 3, 3]:
        query, key, cos, sin = inputs
        alike = len({each.dtype for each in inputs}) == 1 and query.shape[2:] == key.shape[2:]
        fixed = not (cos.requires_grad or sin.requires_grad)
        if alike and fixed and cos.shape[1] == key.shape[2] and agrees(key.shape[3], cos.shape[2]):
            return rotate(*inputs)
    return plain(*inputs, **options)
