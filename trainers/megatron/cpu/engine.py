"""Offers our layers under Transformer Engine's module names."""

import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch

from trainers.megatron.cpu import layers

# megatron-core chooses its calls by version; this is the interface that `layers` follows.
VERSION = "2.6.0"
LAYERS = (
    "DotProductAttention",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "Linear",
    "RMSNorm",
)


class FusedAdam(torch.optim.AdamW):
    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(
            params, **{key: options[key] for key in ("lr", "betas", "eps", "weight_decay")}
        )


class _Fp8IsOff:
    @staticmethod
    def is_fp8_enabled() -> bool:
        return False


def _no_effect(*_: Any, **__: Any) -> nullcontext[None]:
    return nullcontext()


def _only_named(*names: str) -> dict[str, type]:
    """Classes that Megatron subclasses or tests for, and never makes here."""
    return {name: type(name, (), {}) for name in names}


def register() -> None:
    fp8 = {"fp8_autocast": _no_effect, "fp8_model_init": _no_effect}
    contents: dict[str, dict[str, Any]] = {
        "": {"__version__": VERSION},
        ".common": {},
        ".common.recipe": _only_named("DelayedScaling"),
        ".pytorch": {**{name: getattr(layers, name) for name in LAYERS}, **fp8},
        ".pytorch.distributed": {
            **_only_named("CudaRNGStatesTracker"),
            "activation_recompute_forward": _no_effect,
        },
        ".pytorch.fp8": {**fp8, "FP8GlobalStateManager": _Fp8IsOff},
        ".pytorch.ops": _only_named("FusibleOperation", "Sequential"),
        ".pytorch.optimizers": {"FusedAdam": FusedAdam, "FusedSGD": torch.optim.SGD},
        ".pytorch.tensor": _only_named("QuantizedTensor"),
    }
    for suffix, members in contents.items():
        name = f"transformer_engine{suffix}"
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
