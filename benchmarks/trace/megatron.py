"""Megatron's own step, in the product's CPU mode, with layers that keep what Transformer Engine's keep."""

from pathlib import Path
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn

from benchmarks.trace.kernels import RmsNorm
from benchmarks.trace.values import skip_saving
from tests.support.tiny import make_tokenizer
from trainers.megatron.cpu import layers
from trainers.megatron.training import prepare_imports


def install(folder: Path) -> None:
    prepare_imports(on_gpu=False)
    from mcore_bridge.bridge.gpt_bridge import GPTBridge

    from trainers.megatron.stepper import MegatronStepper

    make_tokenizer().save_pretrained(folder)  # ms-swift opens one, and the job never uses it.
    GPTBridge.load_weights = MegatronStepper._announce = lambda *_, **__: None
    MegatronStepper.save = skip_saving
    layers._normalize = lambda _layer, inputs, weight, _bias: RmsNorm.apply(inputs, weight)
    layers.DotProductAttention.forward = _attend
    layers.GroupedLinear.forward = _multiply_groups


def _attend(
    _layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *_: Any,
    **options: Any,
) -> torch.Tensor:
    bounds, longest = options["cu_seqlens_q"], int(options["max_seqlen_q"])
    return varlen_attn(
        query, key, value, bounds, bounds, longest, longest, enable_gqa=True
    ).flatten(1)


def _multiply_groups(layer: Any, inputs: torch.Tensor, _splits: Any, **_: Any) -> Any:
    weights, biases = (
        [getattr(layer, f"{kind}{index}") for index in range(layer.num_gemms)]
        for kind in ("weight", "bias")
    )
    outputs = _GroupedProduct.apply(inputs, *weights)
    return (outputs, biases) if layer.return_bias else outputs


class _GroupedProduct(torch.autograd.Function):
    """It writes all groups into one output, and keeps its input only for weights that train."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.trains, ctx.shape = ctx.needs_input_grad[1], inputs.shape
        ctx.save_for_backward(inputs if ctx.trains else None, *weights)
        return inputs.new_empty(len(inputs), len(weights[0]))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = (torch.empty_like(w) if ctx.trains else None for w in ctx.saved_tensors[1:])
        return upstream.new_empty(ctx.shape), *gradients
