"""The forward pass of linear layers that have LoRA factors: one adapter's, or those of a stack.

PEFT's own makes three more tensors of the output's size in each direction. The factors are the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from trainers.kernels.gating import gated
from trainers.kernels.lora import Projection, project
from trainers.modeling.experts import packing_of
from trainers.modeling.precision import FLOAT32_NAMES
from trainers.modeling.quantization import is_nf4, unpacked_nf4
from trainers.modeling.quantized_linears import unpacked_line

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
"""Layers of one module that usually read the same tensor. If they do not, only time is lost."""


class LoraForward:
    """Stands in for the forward of `layer`, which is `base` or wraps it."""

    def __init__(
        self,
        layer: nn.Module,
        base: Any,
        factors: Callable[[], tuple[torch.Tensor, torch.Tensor]],
        scale: float,
        dropout: float,
    ) -> None:
        """`factors` gives `down` and `up`, as a `Projection` holds them."""
        self._layer, self._base, self._factors = layer, base, factors
        self._scale, self._dropout = scale, dropout
        self._frozen = base.forward if layer is base else base
        self.siblings = [self]
        self._ready: tuple[torch.Tensor, torch.Tensor] | None = None
        """An input and its output, if a sibling's call has computed that."""

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        ready, self._ready = self._ready, None
        if ready is not None and ready[0] is inputs:
            return ready[1]
        if not self._is_fused():
            return self._beside_base(inputs)
        outputs = self._project(self.siblings, inputs)
        for sibling, output in zip(self.siblings, outputs, strict=True):
            sibling._ready = None if sibling is self else (inputs, output)
        return outputs[self.siblings.index(self)]

    def after_gate(self, gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
        if not self._is_fused():
            return self._beside_base(gated(gate, up, activation))
        return self._project([self], up, gate, activation)[0]

    @property
    def kind(self) -> tuple[type, bool]:
        """Siblings are of one kind."""
        return type(self._base), FLOAT32_NAMES in vars(self._base)

    def _is_fused(self) -> bool:
        # For the few rows of decoding, bitsandbytes has a kernel that unpacks nothing.
        plain = type(self._base) is nn.Linear or (is_nf4(self._base) and torch.is_grad_enabled())
        return plain and not (self._dropout and self._layer.training)

    def _project(
        self,
        members: list["LoraForward"],
        inputs: torch.Tensor,
        gate: torch.Tensor | None = None,
        activation: str | None = None,
    ) -> list[torch.Tensor]:
        base = self._base
        held = packing_of(base, "weight", base.weight) or base.weight
        dtype = base.compute_dtype if is_nf4(base) else held.dtype
        dtype = torch.promote_types(inputs.dtype, dtype)
        gate = None if gate is None else gate.flatten(0, -2).to(dtype)
        projections = [member._projection() for member in members]
        outputs = project(
            inputs.flatten(0, -2).to(dtype), projections, self._scale, gate, activation
        )
        return [output.unflatten(0, inputs.shape[:-1]).to(inputs.dtype) for output in outputs]

    def _projection(self) -> Projection:
        base = self._base
        # A sharded engine empties this parameter and fills it again, so no view of it is kept.
        return Projection(partial(dense_weight, base, base.weight), base.bias, *self._factors())

    def _beside_base(self, inputs: torch.Tensor) -> torch.Tensor:
        frozen = self._frozen(inputs)
        down, up = (f.to(frozen.dtype).reshape(-1, *f.shape[-2:]) for f in self._factors())
        rows = inputs.to(frozen.dtype).reshape(len(down), -1, inputs.shape[-1])
        if self._dropout and self._layer.training:
            # Copies get one mask: the one that each has alone.
            alone = len(rows) == 1
            dropped = F.dropout(rows if alone else torch.ones_like(rows[0]), self._dropout)
            rows = dropped if alone else rows * dropped
        by_copy = frozen.reshape(*rows.shape[:2], frozen.shape[-1])
        return torch.baddbmm(by_copy, rows @ down.mT, up.mT, alpha=self._scale).view_as(frozen)


def dense_weight(base: Any, weight: torch.Tensor) -> torch.Tensor:
    """Outputs by inputs. `weight` is the layer's own, whole and perhaps quantized."""
    if is_nf4(base):
        return unpacked_nf4(weight, base)
    if packing := packing_of(base, "weight", weight):
        return unpacked_line(weight, packing)
    return weight.T if isinstance(base, Conv1D) else weight


def use_fused_forward(model: nn.Module, adapter: str) -> None:
    for module in model.modules():
        layer: Any = module
        linear = isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)
        if linear and adapter in layer.lora_A:
            factors = partial(factors_of, layer, adapter)
            dropout = getattr(layer.lora_dropout[adapter], "p", 0.0)
            scale = layer.scaling[adapter]
            layer.forward = LoraForward(layer, layer.base_layer, factors, scale, dropout)
    join_siblings(model)


def join_siblings(model: nn.Module) -> None:
    for parent in model.modules():
        forwards = {name: vars(child).get("forward") for name, child in parent.named_children()}
        for names in SIBLINGS:
            found = [each for each in map(forwards.get, names) if isinstance(each, LoraForward)]
            for forward in found:
                forward.siblings = [other for other in found if other.kind == forward.kind]


def factors_of(layer: Any, adapter: str) -> tuple[torch.Tensor, torch.Tensor]:
    return layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
