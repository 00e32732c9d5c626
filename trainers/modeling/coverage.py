"""Describes what a job really trains and what was really quantized, from the live model."""

import math
from collections import Counter
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedModel

from trainers.kernels.packing import Nf4
from trainers.modeling.experts import packing_of
from trainers.modeling.module_map import ModuleMap
from trainers.modeling.quantization import nf4_layers


def element_count(parameter: torch.Tensor) -> int:
    """Of the whole parameter, also where ZeRO-3 has emptied it."""
    return math.prod(getattr(parameter, "ds_shape", parameter.shape))


def coverage(model: PreTrainedModel, module_map: ModuleMap) -> dict[str, Any]:
    adapted: Counter[str] = Counter()
    whole: Counter[str] = Counter()
    for name, module in model.named_modules():
        leaf = name.rpartition(".")[2]
        if isinstance(module, ParamWrapper):
            adapted[f"experts.{module.parameter_name}"] += 1
        elif isinstance(module, LoraLayer):
            adapted[leaf] += 1
        elif isinstance(module, ModulesToSaveWrapper):
            whole[leaf] += 1
    quantized = nf4_layers(model)
    quantized_count = sum(math.prod(layer.quant_state.shape) for layer in quantized)
    packed_count = sum(element_count(layer.weight) for layer in quantized)
    sizes = {name: element_count(parameter) for name, parameter in model.named_parameters()}
    nf4_experts = 0
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if packing := packing_of(model.get_submodule(path), leaf, parameter):
            sizes[name] = math.prod((*parameter.shape[:-1], *packing.shape))
            nf4_experts += sizes[name] * isinstance(packing, Nf4)
    base = {
        name.replace(".base_layer", ""): n for name, n in sizes.items() if ".default." not in name
    }
    return {
        "base_parameters": sum(base.values()) - packed_count + quantized_count,
        "trainable_parameters": sum(
            sizes[n] for n, p in model.named_parameters() if p.requires_grad
        ),
        "expert_parameters": sum(base[name] for name in module_map.expert_parameters),
        "quantized_parameters": quantized_count + nf4_experts,
        "lora_modules": dict(adapted),
        "saved_modules": dict(whole),
    }
