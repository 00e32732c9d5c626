"""Names the parts of a model: its text layers, linear layers, experts and routers."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

ROUTER_NAMES = ("gate", "router")
EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class ModuleMap:
    layers: list[str]
    linears: list[str]
    """Linear layers inside the text layers, routers aside."""
    attention_linears: list[str]
    odd_linears: list[str]
    """Subclasses of Linear with a forward of their own, which LoRA would get wrong."""
    expert_parameters: list[str]
    """Fused 3-D weights, one slice for each expert."""
    routers: list[str]
    other_towers: list[str]
    """Vision and audio models beside the text model."""


def map_modules(model: PreTrainedModel) -> ModuleMap:
    """Of a model with no adapter on it."""
    modules = dict(model.named_modules())
    decoder = model.get_decoder()
    towers = [
        name
        for name, module in modules.items()
        if isinstance(module, PreTrainedModel)
        and not any(inner is decoder for inner in module.modules())
        and not any(outer is module for outer in decoder.modules())
    ]
    layers = layers_of(model)
    inside = {name: module for name, module in modules.items() if is_within(name, layers)}
    routers = [
        f"{name}.{child}"
        for name, module in inside.items()
        if hasattr(module, "experts")
        for child, _ in module.named_children()
        if child in ROUTER_NAMES
    ]
    attentions = [name for name, module in inside.items() if _mixes_tokens(name, module)]
    candidates = {
        name: module
        for name, module in inside.items()
        if isinstance(module, nn.Linear | Conv1D) and not is_within(name, routers)
    }
    linears = [name for name, module in candidates.items() if _is_plain(module)]
    return ModuleMap(
        layers=layers,
        linears=linears,
        attention_linears=[name for name in linears if is_within(name, attentions)],
        odd_linears=[name for name, module in candidates.items() if not _is_plain(module)],
        expert_parameters=[
            f"{name}.{weight}"
            for name, module in inside.items()
            if name.endswith(".experts")
            for weight, _ in module.named_parameters(recurse=False)
            if weight in EXPERT_WEIGHTS
        ],
        routers=routers,
        other_towers=towers,
    )


def is_mixer(module: nn.Module) -> bool:
    """Whether it is a layer's attention, linear or not."""
    return type(module).__name__.endswith(("Attention", "GatedDeltaNet"))


def is_expert_tensor(name: str) -> bool:
    """Whether it belongs to fused experts, and so has a slice for each."""
    return name.split(".")[-2:-1] == ["experts"]


def is_within(name: str, ancestors: Iterable[str]) -> bool:
    """Whether `name` is one of `ancestors` or lies below one."""
    return f"{name}.".startswith(tuple(f"{ancestor}." for ancestor in ancestors))


def layers_of(model: PreTrainedModel) -> list[str]:
    stacks = [
        module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)
    ]
    stack = max(stacks, key=lambda modules: sum(1 for _ in modules.parameters()))
    name = next(name for name, module in model.named_modules() if module is stack)
    return [f"{name}.{index}" for index in range(len(stack))]


def _mixes_tokens(name: str, module: nn.Module) -> bool:
    leaf = name.rpartition(".")[2]
    return "attn" in leaf or "attention" in leaf or type(module).__name__.endswith("Attention")


def _is_plain(module: nn.Module) -> bool:
    quantized = type(module).__module__.startswith("bitsandbytes.")
    return quantized or type(module).forward in (nn.Linear.forward, Conv1D.forward)
