"""Tiny models as the tools that quantize beforehand write them, each beside its weights unpacked.

bitsandbytes and compressed-tensors write their own. The others are written from their formats.
"""

import json
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.tiny import make_model

GROUP = 16
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits):
    """Along the last dimension, the first in the lowest bits."""
    shifted = codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).int()


def in_groups(weight, bits, groups):
    """Codes by input and output, zeros and scales by group and output, and what they stand for."""
    members = torch.stack([weight.T[groups == group] for group in groups.unique()])
    scales = ((members.amax(1) - members.amin(1)) / (2**bits - 1)).half()
    zeros = (-members.amin(1) / scales).round().clamp(1, 2**bits - 1)
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, ((codes - zeros[groups]).half() * scales[groups]).T


def gptq(weight, bits):
    """With the inputs in no order, as `desc_act` leaves them."""
    groups = torch.randperm(weight.shape[1]) // GROUP
    codes, zeros, scales, values = in_groups(weight, bits, groups)
    parts = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - 1, bits)}
    return parts | {"scales": scales, "g_idx": groups.int()}, values


def awq(weight):
    codes, zeros, scales, values = in_groups(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
    return parts | {"scales": scales}, values


def nvfp4(weight):
    blocks, whole = weight.unflatten(1, (-1, GROUP)), weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2, keepdim=True) / 6 / whole).to(torch.float8_e4m3fn)
    codes = ((blocks / (scales.float() * whole))[..., None] - FP4).abs().argmin(-1)
    packed = words(codes.flatten(1), 4).view(torch.uint8)
    parts = {"weight": packed, "weight_scale": scales[..., 0], "weight_scale_2": whole}
    return parts | {"input_scale": torch.ones(())}, (FP4[codes] * (scales.float() * whole)).flatten(
        1
    )


def fp8(weight):
    values = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def compressed(form, settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    group = {"targets": ["Linear"], "weights": settings}
    arguments = (scheme := QuantizationScheme.model_validate(group)).weights

    def quantize(weight):
        blocks = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        whole = generate_gparam(weight.min(), weight.max()) if "nvfp4" in form else None
        scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), arguments, whole)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        state |= {} if whole is None else {"weight_global_scale": whole}
        compressor = BaseCompressor.get_value_from_registry(form)
        parts = compressor.compress(state, scheme)
        values = compressor.decompress(parts, scheme)["weight"]
        exact = fake_quantize(weight, scale, zero, arguments, global_scale=whole)
        assert (values - exact).norm() < 0.01 * exact.norm()
        return parts, values

    config = {"format": form, "config_groups": {"all": group}, "ignore": ["lm_head"]}
    return quantize, config | {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def bnb(kind):
    def quantize(weight):
        from bitsandbytes import functional

        if kind == "int8":
            values, scales, _ = functional.int8_vectorwise_quant(weight.half())
            parts = {"weight": values, "SCB": scales, "weight_format": torch.tensor(0).byte()}
            return parts, functional.int8_vectorwise_dequant(values, scales)
        values, state = functional.quantize_4bit(weight.view(-1, 64), quant_type=kind)
        unpacked, state.shape = functional.dequantize_4bit(values, state), weight.shape
        parts = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        return parts | {"weight": values}, unpacked.view_as(weight)

    return quantize, BitsAndBytesConfig(
        **{f"load_in_{8 if kind == 'int8' else 4}bit": True}
    ).to_dict()


INT4 = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": GROUP}
FORMATS = {
    "gptq4": lambda: (
        partial(gptq, bits=4),
        {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
    ),
    "gptq8": lambda: (
        partial(gptq, bits=8),
        {"quant_method": "gptq", "bits": 8, "group_size": GROUP},
    ),
    "awq": lambda: (
        awq,
        {"quant_method": "awq", "bits": 4, "version": "gemm", "group_size": GROUP},
    ),
    "modelopt-nvfp4": lambda: (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt-fp8": lambda: (fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "compressed-int4": partial(compressed, "pack-quantized", INT4),
    "compressed-fp8": partial(
        compressed, "float-quantized", {"type": "float", "strategy": "channel"}
    ),
    "compressed-nvfp4": partial(
        compressed, "nvfp4-pack-quantized", NVFP4 | {"scale_dtype": "torch.float8_e4m3fn"}
    ),
    "bnb-fp4": partial(bnb, "fp4"),
    "bnb-int8": partial(bnb, "int8"),
}


def prequantized(folder, kind, form, **changes):
    """The quantized model's folder and the unpacked one's. Experts are quantized one by one."""
    small, wide = (make_model(folder / name, kind, **changes) for name in ("small", "wide"))
    (quantize, stored), tensors = FORMATS[form](), load_file(wide / "model.safetensors")
    packed = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, values = quantize(packed.pop(name))
        packed |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
        tensors[name] = values.float().contiguous()
    save_file(packed, small / "model.safetensors", {"format": "pt"})
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    set_quantization(small, stored)
    return small, wide


def set_quantization(folder, stored):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": stored}))


def saved_in_nf4(folder, kind):
    """By transformers itself, with double quantization."""
    source = make_model(folder / "source", kind, hidden_size=64)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    small = make_model(folder / "small", kind, hidden_size=64)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=nf4).save_pretrained(small)
    return small, source
