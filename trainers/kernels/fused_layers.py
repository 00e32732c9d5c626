"""Llama's norm and rotary embedding, which most models repeat, in fewer passes over memory.

A model gets them only where its own code is Llama's, instruction for instruction.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama as llama

ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[None]:
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    rotating = [source for source in sources if _rotates_as_llama(source)]
    with ExitStack() as undo:
        for source in rotating:
            undo.enter_context(mock.patch.object(source, ROTARY_FUNCTIONS[0], _rotate_both))
        for norm in filter(is_llama_norm, model.modules()):
            undo.enter_context(forward_replaced(norm, partial(_normalize, norm)))
        yield


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


def is_llama_norm(module: nn.Module) -> bool:
    return _instructions(module.forward) == _NORM


def _rotates_as_llama(source: object) -> bool:
    return [_instructions(getattr(source, name, None)) for name in ROTARY_FUNCTIONS] == _ROTARY


def _instructions(function: object) -> object:
    """Without the docstring. A wrapper equals nothing, as its code does not show what it wraps."""
    if (code := getattr(function, "__code__", None)) is None or code.co_freevars:
        return object()
    constants = [value for value in code.co_consts if value != function.__doc__]
    return code.co_code, code.co_names, constants, getattr(function, "__defaults__", None)


_NORM = _instructions(llama.LlamaRMSNorm.forward)
_ROTARY = [_instructions(getattr(llama, name)) for name in ROTARY_FUNCTIONS]
_plain_rotation = llama.apply_rotary_pos_emb


def _normalize(norm: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    weight, epsilon = norm.weight, norm.variance_epsilon
    if weight.dtype != hidden_states.dtype or weight.shape != hidden_states.shape[-1:]:
        return type(norm).forward(norm, hidden_states)
    if hidden_states.is_cpu:
        return _CpuNorm.apply(hidden_states, weight, epsilon)
    return F.rms_norm(hidden_states, weight.shape, weight, epsilon)


class _CpuNorm(torch.autograd.Function):
    """torch fuses `rms_norm` only on GPUs."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> torch.Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / inputs.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).to(inputs.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        scaled = upstream * scale
        both = scaled * inputs
        along = (both @ weight.float())[..., None] * scale.square() / inputs.shape[-1]
        weight_grad = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return scaled.mul_(weight).addcmul_(inputs, along, value=-1), weight_grad, None


def _rotate_both(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, unsqueeze_dim: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    if cos.requires_grad or sin.requires_grad:
        return _plain_rotation(q, k, cos, sin, unsqueeze_dim)
    return _Rotation.apply(q, k, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return tuple(_turned(tensor, cos, first, second, 1) for tensor in (query, key))

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return *(_turned(tensor, cos, second, first, -1) for tensor in upstream), None, None


def _turned(
    tensor: torch.Tensor, cos: torch.Tensor, first: torch.Tensor, second: torch.Tensor, sign: int
) -> torch.Tensor:
    """Each half gains the other, times its sine."""
    turned = tensor * cos
    (left, right), (new_left, new_right) = tensor.chunk(2, -1), turned.chunk(2, -1)
    new_left.addcmul_(right, first, value=-sign)
    new_right.addcmul_(left, second, value=sign)
    return turned
