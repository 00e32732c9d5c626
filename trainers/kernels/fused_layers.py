"""Llama's norm, which most models repeat, in fewer passes over memory and with less kept."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

# A prime, so that a norm that works on groups of channels cannot pass for a plain one.
TRIAL_WIDTH = 31


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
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
    """Whether it gives the values of Llama's norm, bit for bit. Its own weight is not read, so it
    may be sharded or on the meta device."""
    return (
        hasattr(module, "variance_epsilon")
        and "forward" not in vars(module)
        and [name for name, _ in module.named_parameters()] == ["weight"]
        and len(inspect.signature(module.forward).parameters) == 1  # Some take a gate as well.
        and all(_agrees_with_llama(module, dtype) for dtype in (torch.float32, torch.bfloat16))
    )


def _agrees_with_llama(module: nn.Module, dtype: torch.dtype) -> bool:
    wave = torch.arange(TRIAL_WIDTH, dtype=torch.float32, device="cpu").sin()
    # Epsilon shows in the small row, and any clipping in the large one.
    states = torch.stack([wave * 1e-3, wave * 1e3])[None].to(dtype)
    twin: Any = copy.copy(module)
    vars(twin)["weight"] = (2 + wave.flip(0)).to(dtype)
    try:
        found = twin.forward(states)
        return found.dtype == dtype and torch.equal(found, LlamaRMSNorm.forward(twin, states))
    except Exception:  # Whatever cannot take this input is another layer.
        return False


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
