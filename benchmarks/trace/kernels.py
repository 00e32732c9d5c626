"""Stand-ins for GPU kernels. Each makes, keeps and borrows the tensors that its kernel's source does."""

import math
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationMixin

from benchmarks.trace.tensors import FakeTensors
from trainers.job import DELTA_RULE_CHUNK
from trainers.kernels.compiled import Compiled

_launch: Any = None
"""Tells the trace of a kernel that a stand-in skips: its name, what it reads and what it writes."""


def install(fake: FakeTensors) -> None:
    import trainers.modeling.attention

    global _launch
    _launch = lambda *given: fake.observer(*given)  # noqa: E731
    # The product asks this before it takes a path that is only for CPUs.
    torch.Tensor.is_cpu = property(lambda _tensor: False)
    trainers.modeling.attention.has_varlen = lambda _device, dtype, width: (
        dtype.itemsize == 2 and width <= 256
    )
    F.rms_norm = lambda inputs, _shape, weight=None, eps=None: RmsNorm.apply(inputs, weight)
    Compiled.fused = lambda kernel, *rows, **whole: fake.as_one_kernel(kernel.plain, *rows, **whole)
    F.dropout, F.scaled_dot_product_attention = _dropout, _attend
    trainers.modeling.attention.causal_lower_right = lambda *_: (
        None
    )  # The kernel needs no tensor for it.
    _decode_experts_as_on_gpus()
    fake.workspaces[torch.ops.torch_attn._varlen_attn_backward.default] = _flash_backward_bytes


def _decode_experts_as_on_gpus() -> None:
    """Off the CPU, `generate` copies an expert's weights for each token that visits it."""
    switch = GenerationMixin._optimize_model_for_decode
    GenerationMixin._optimize_model_for_decode = lambda model: switch(
        SimpleNamespace(
            device=torch.device("cuda"),
            get_experts_implementation=model.get_experts_implementation,
            set_experts_implementation=model.set_experts_implementation,
        )
    )


def install_nf4(fake: FakeTensors) -> None:
    import bitsandbytes  # noqa: F401

    def unpacked(inputs: torch.Tensor, _packed: Any, shape: list[int], *_: Any, **__: Any) -> int:
        return math.prod(shape) * inputs.itemsize

    fake.workspaces[torch.ops.bitsandbytes.gemm_4bit.default] = unpacked


def install_linear_attention(model_class: type, *, delta_rule: bool, convolution: bool) -> None:
    """Those of flash-linear-attention and causal-conv1d; without them, transformers' own code runs."""
    import trainers.modeling.delta_net

    trainers.modeling.delta_net.runs_kernel = lambda function, _: (
        function in (_delta_rule, _convolution)
    )
    source = sys.modules[model_class.__module__]
    for name, stand_in in {
        "torch_chunk_gated_delta_rule": delta_rule and _delta_rule,
        "torch_recurrent_gated_delta_rule": delta_rule and _delta_rule,
        "causal_conv1d_fn": convolution and _convolution,
        "causal_conv1d_update": convolution and _convolution,
    }.items():
        if stand_in and hasattr(source, name):
            setattr(source, name, stand_in)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        inputs = inputs.contiguous()
        ctx.save_for_backward(inputs, weight, _floats(inputs, inputs.shape[:-1]))
        _launch("rms_norm", inputs, inputs)
        return torch.empty_like(inputs)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, _ = ctx.saved_tensors
        _launch("rms_norm_backward", (inputs, upstream), inputs)
        return torch.empty_like(inputs), torch.empty_like(weight) if ctx.needs_input_grad[
            1
        ] else None


def _dropout(
    inputs: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """CUDA's keeps a mask of bytes, and CPU's one of floats."""
    return torch.native_dropout(inputs, p, True)[0] if training and p else inputs


class _Attention(torch.autograd.Function):
    """Flash or memory-efficient attention. CPU's kernel takes no dropout, nor values of another width."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, bias: Any) -> torch.Tensor:
        rows, heads, tokens, _ = query.shape
        output = query.new_empty(rows, tokens, heads, value.shape[3]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, bias, output, _floats(query, query.shape[:3]))
        _launch("attention", (query, key, value, bias), output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        _scratch = query.new_empty(_flash_backward_bytes(upstream, query, key), dtype=torch.uint8)
        _launch("attention_backward", (upstream, *ctx.saved_tensors), (query, key, value))
        return *map(torch.empty_like, (query, key, value)), None


def _attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
    bias = None if attn_mask is None else attn_mask.to(query.dtype)
    return _Attention.apply(query, key, value, bias)


def _flash_backward_bytes(
    _upstream: Any, query: torch.Tensor, key: torch.Tensor, *_: Any, **__: Any
) -> int:
    """The queries' gradient in float32; and for grouped heads, the keys' and values' for each head."""
    return query.numel() * (4 + 2 * query.itemsize * (key.shape[1] != query.shape[1]))


class _DeltaRule(torch.autograd.Function):
    """flash-linear-attention's `ChunkGatedDeltaRuleFunction`, which finds its states again in backward."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        query, key, value, decay, beta = (tensor.contiguous() for tensor in inputs)
        normed = [torch.empty_like(query), torch.empty_like(key)]
        scales = [_floats(query, query.shape[:-1]) for _ in normed]
        solved = key.new_empty(*value.shape[:-1], DELTA_RULE_CHUNK)
        ctx.save_for_backward(*normed, value, torch.empty_like(decay), beta, solved, *scales)
        _scratch = _chunk_states(key, value), *map(torch.empty_like, (key, value, value))
        _launch("linear_attention", inputs, value)
        return torch.empty_like(value)

    @staticmethod
    def backward(ctx: Any, _upstream: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = _query, key, value, *_ = ctx.saved_tensors[:5]
        _states = _chunk_states(key, value), _chunk_states(key, value)
        _scratch = [torch.empty_like(like) for like in (*[key] * 3, *[value] * 4)]
        _launch("linear_attention_backward", (*inputs, value), inputs)
        return tuple(map(torch.empty_like, inputs))


def _delta_rule(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, g: Any, beta: Any, **options: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    state = (len(value), value.shape[2], key.shape[3], value.shape[3])
    output = _DeltaRule.apply(query, key, value, g, beta)
    return output, _floats(value, state) if options.get("output_final_state") else None


def _chunk_states(key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    rows, length, heads, width = value.shape
    return key.new_empty(rows, -(-length // DELTA_RULE_CHUNK), heads, key.shape[3], width)


class _Convolution(torch.autograd.Function):
    """causal-conv1d's has the activation inside it, and keeps only its input."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        _launch("convolution", inputs, inputs)
        return torch.empty_like(inputs)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _launch("convolution_backward", (upstream, *ctx.saved_tensors), upstream)
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _convolution(inputs: torch.Tensor, weight: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return _Convolution.apply(inputs, weight)


def _floats(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return like.new_empty(shape, dtype=torch.float32)
