"""NF4 for QLoRA: which layers are quantized, and how they compute."""

import copy
import re
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainers.modeling.module_map import ModuleMap, is_within


def nf4_config(
    shapes: PreTrainedModel, module_map: ModuleMap, dtype: torch.dtype, unquantized: tuple[str, ...]
) -> BitsAndBytesConfig:
    """The text layers' linear layers, less those that are trained whole."""
    modules = dict(shapes.named_modules())
    trained = [name for name in modules if name.endswith(unquantized)]
    quantized = {name for name in module_map.linears if not is_within(name, trained)}
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[
            f"{re.escape(name)}$"
            for name, module in modules.items()
            if isinstance(module, nn.Linear | Conv1D) and name not in quantized
        ],
    )


def nf4_modules(shapes: PreTrainedModel, config: BitsAndBytesConfig) -> list[str]:
    """Those that loading quantizes, by transformers' own rules."""
    from transformers.quantizers import AutoHfQuantizer

    model = copy.deepcopy(shapes)
    AutoHfQuantizer.from_config(config, pre_quantized=False).preprocess_model(
        model, device_map=None
    )
    layers = set(nf4_layers(model))
    return [name for name, module in model.named_modules() if module in layers]


def through_nf4(
    weight: torch.Tensor, config: BitsAndBytesConfig, device: torch.device
) -> torch.Tensor:
    """The values that a layer computes with once this weight is loaded into it."""
    import bitsandbytes

    packed = bitsandbytes.nn.Params4bit(
        weight.to(config.bnb_4bit_compute_dtype).contiguous(),
        requires_grad=False,
        compress_statistics=config.bnb_4bit_use_double_quant,
        quant_type=config.bnb_4bit_quant_type,
    ).to(device)
    return bitsandbytes.functional.dequantize_4bit(packed.data, packed.quant_state).cpu()


def nf4_layers(model: nn.Module) -> list[Any]:
    return list(filter(is_nf4, model.modules()))


def is_nf4(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear4bit" and not hasattr(module, "base_layer")


def unpacked_nf4(weight: torch.Tensor, layer: Any) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit

    dense: torch.Tensor = dequantize_4bit(weight.data, layer.quant_state)
    return dense


def steady_nf4_layers(model: nn.Module, device: torch.device) -> None:
    """Linear4bit's own forward replaces a weight that FSDP gathered, and on some CPUs repacks it,
    at the first validation, into a form that has no gradient."""
    import bitsandbytes

    def forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        outputs = bitsandbytes.matmul_4bit(
            inputs.to(layer.compute_dtype), layer.weight, layer.quant_state, bias=layer.bias
        )
        return outputs.to(inputs.dtype)

    for layer in nf4_layers(model):
        layer.quant_state.to(device)
        layer.forward = partial(forward, layer)
