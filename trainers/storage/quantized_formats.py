"""Files that a tool has quantized beforehand: which tensors make a weight, and how they unpack.

bitsandbytes and compressed-tensors unpack their own. GPTQModel does so only inside layers of its own,
which cannot be sharded or stand for fused experts, so GPTQ and AWQ are unpacked here.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from trainers.events import WorkerError

Parts = dict[str, torch.Tensor]
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
COMPRESSED = ("pack", "float", "int", "naive", "nvfp4-pack", "mxfp4-pack")
LIBRARIES = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors"}
"""The module that a method needs."""


@dataclass(frozen=True)
class QuantizedWeight:
    shape: torch.Size
    read: Callable[[], Parts]
    unpack: Callable[[Parts], torch.Tensor]
    """The same for all weights of one kind and shape."""
    batches: bool
    """Whether `unpack` also takes the parts of many weights, stacked."""


@dataclass(frozen=True)
class Layer:
    """The stored tensors of one linear layer, by what follows its name."""

    name: str
    shapes: Mapping[str, torch.Size]
    get: Callable[[str], torch.Tensor]

    def reader(self, *names: str) -> Callable[[], Parts]:
        if lacking := [name for name in names if name not in self.shapes]:
            raise WorkerError(
                f"{self.name} is quantized, and lacks its {lacking[0]}. Copy the model again."
            )
        return lambda: {name: self.get(name) for name in names}


class Format(ABC):
    marks: tuple[str, ...]
    """A layer that has any of these is quantized."""

    @abstractmethod
    def weight(self, layer: Layer) -> QuantizedWeight: ...


def format_of(settings: Mapping[str, Any] | None) -> Format | None:
    """From a `quantization_config`. None for the FP8 and MXFP4 files that transformers unpacks."""
    if not settings:
        return None
    if (method := method_of(settings)) in ("fp8", "mxfp4"):
        return None
    _require("its method", method, FORMATS)
    return FORMATS[method](settings)


def method_of(settings: Mapping[str, Any]) -> str:
    older = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return str(settings.get("quant_method") or ("bitsandbytes" if older else None)).lower()


def _require(what: str, value: object, known: Container[object]) -> None:
    if value not in known:
        raise WorkerError(f"raysft cannot unpack it: {what} is {value}")


class Bitsandbytes(Format):
    states = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
    marks = (*states, "SCB")

    def __init__(self, _settings: Mapping[str, Any]) -> None:
        pass

    def weight(self, layer: Layer) -> QuantizedWeight:
        if "SCB" in layer.shapes:
            return QuantizedWeight(
                layer.shapes["weight"], layer.reader("weight", "SCB"), _int8, True
            )
        (name,) = (name for name in self.states if name in layer.shapes)
        state = json.loads(layer.get(name).numpy().tobytes())
        nested = ("weight.nested_absmax", "weight.nested_quant_map") * ("nested_offset" in state)
        stored = layer.reader("weight", "weight.absmax", *nested)
        offset = {"offset": torch.tensor(state["nested_offset"])} if nested else {}
        shape = torch.Size(state["shape"])
        kind = (
            state["quant_type"],
            state["dtype"],
            state["blocksize"],
            state.get("nested_blocksize"),
        )
        return QuantizedWeight(
            shape, lambda: stored() | offset, partial(_four_bits, shape, *kind), False
        )


def _int8(parts: Parts) -> torch.Tensor:
    return parts["weight"] * (parts["SCB"][..., None] / 127)


def _four_bits(
    shape: torch.Size, kind: str, dtype: str, block: int, nested_block: int | None, parts: Parts
) -> torch.Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    # One block in a row: the kernel for CPUs is wrong where a block spans rows.
    rows = shape if shape.numel() % block else torch.Size([shape.numel() // block, block])
    state = QuantState(parts["weight.absmax"], rows, None, block, kind, getattr(torch, dtype))
    if nested_block:
        scales, table = parts["weight.nested_absmax"], parts["weight.nested_quant_map"]
        state.state2 = QuantState(scales, None, table, nested_block, None, torch.float32)
        state.nested, state.offset = True, parts["offset"]
    weight: torch.Tensor = dequantize_4bit(parts["weight"].view(torch.uint8).view(-1, 1), state)
    return weight.view(shape)


class CompressedTensors(Format):
    marks = ("weight_scale",)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        from compressed_tensors.quantization import QuantizationScheme

        _require("quantization_status", settings.get("quantization_status"), ["compressed"])
        _require("transform_config", "set" if settings.get("transform_config") else None, [None])
        _require(
            "its sparsity", (settings.get("sparsity_config") or {}).get("format"), [None, "dense"]
        )
        self._schemes = []
        for group in (settings.get("config_groups") or {}).values():
            form = group.get("format") or settings.get("format")
            _require("its format", form, [f"{name}-quantized" for name in COMPRESSED])
            order = (group.get("weights") or {}).get("actorder")
            _require("actorder", order, [None, False, "weight", "static"])
            self._schemes.append(QuantizationScheme.model_validate({**group, "format": form}))

    def weight(self, layer: Layer) -> QuantizedWeight:
        from compressed_tensors.utils.match import match_name

        named = (s for s in self._schemes if any(match_name(layer.name, t) for t in s.targets))
        general = (scheme for scheme in self._schemes if "Linear" in scheme.targets)
        if (scheme := next(named, None) or next(general, None)) is None:
            raise WorkerError(f"{layer.name} is quantized, and config.json does not say how.")
        values = "weight_packed" if "pack" in scheme.format else "weight"
        read = layer.reader(
            values,
            "weight_scale",
            *["weight_zero_point"] * (not scheme.weights.symmetric),
            *["weight_global_scale"] * ("nvfp4" in scheme.format),
        )
        *rows, columns = layer.shapes[values]
        shape = torch.Size([*rows, columns * (1 + ("fp4" in scheme.format))])
        if "weight_shape" in layer.shapes:
            shape = torch.Size(layer.get("weight_shape").tolist())
        return QuantizedWeight(shape, read, partial(_decompressed, scheme, shape), False)


def _decompressed(scheme: Any, shape: torch.Size, parts: Parts) -> torch.Tensor:
    from compressed_tensors.compressors import BaseCompressor

    compressor = BaseCompressor.get_value_from_registry(
        getattr(scheme.format, "value", scheme.format)
    )
    weight: torch.Tensor = compressor.decompress(parts | {"weight_shape": shape}, scheme)["weight"]
    return weight


class Gptq(Format):
    marks = ("qweight",)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        _require(
            "its format",
            "marlin" if settings.get("is_marlin_format") else form,
            ["gptq", "gptq_v2"],
        )
        _require("bits", settings.get("bits"), [2, 4, 8])
        _require("pack_dtype", settings.get("pack_dtype", "int32"), ["int32"])
        _require("adapter", "set" if settings.get("adapter") else None, [None])
        self._zeros_less_one = form == "gptq"

    def weight(self, layer: Layer) -> QuantizedWeight:
        read = layer.reader("qweight", "qzeros", "scales", "g_idx")
        (words, outputs), (inputs,) = layer.shapes["qweight"], layer.shapes["g_idx"]
        _require(f"the bits of {layer.name}", bits := 32 * words // inputs, [2, 4, 8])
        unpack = partial(_gptq, bits, self._zeros_less_one)
        return QuantizedWeight(torch.Size([outputs, inputs]), read, unpack, True)


def _gptq(bits: int, zeros_less_one: bool, parts: Parts) -> torch.Tensor:
    one_in_each = sum(1 << shift for shift in range(0, 32, bits)) * zeros_less_one
    zeros, groups = _codes(parts["qzeros"] + one_in_each, bits), parts["g_idx"][..., None, :].long()
    codes = _codes(parts["qweight"].mT, bits).sub_(zeros.mT.take_along_dim(groups, -1))
    return parts["scales"].mT.take_along_dim(groups, -1).mul_(codes)


class Awq(Format):
    marks = ("qweight",)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        form = settings.get("format") or settings.get("version") or "gemm"
        _require("its version", str(form).lower(), ["gemm"])
        _require("bits", settings.get("bits"), [4])
        _require("backend", settings.get("backend") == "llm-awq" and "llm-awq", [False])

    def weight(self, layer: Layer) -> QuantizedWeight:
        read, (inputs, words) = layer.reader("qweight", "qzeros", "scales"), layer.shapes["qweight"]
        return QuantizedWeight(torch.Size([8 * words, inputs]), read, _awq, True)


def _awq(parts: Parts) -> torch.Tensor:
    # A word holds its four even outputs, and then its four odd ones.
    codes, zeros = (
        _codes(parts[name], 4).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
        for name in ("qweight", "qzeros")
    )
    groups = codes.unflatten(-2, (zeros.shape[-2], -1)).sub_(zeros[..., None, :])
    return (groups * parts["scales"][..., None, :]).flatten(-3, -2).mT


class ModelOpt(Format):
    """NVIDIA's NVFP4 and FP8."""

    marks = ("weight_scale",)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        _require("quant_algo", settings.get("quant_algo"), ["NVFP4", "FP8"])

    def weight(self, layer: Layer) -> QuantizedWeight:
        *rows, columns = layer.shapes["weight"]
        if "weight_scale_2" not in layer.shapes and not layer.shapes["weight_scale"][1:]:
            return QuantizedWeight(
                layer.shapes["weight"], layer.reader("weight", "weight_scale"), _fp8, True
            )
        read = layer.reader("weight", "weight_scale", "weight_scale_2")
        return QuantizedWeight(torch.Size([*rows, 2 * columns]), read, _nvfp4, True)


def _fp8(parts: Parts) -> torch.Tensor:
    weight = parts["weight"].float()
    return weight.mul_(parts["weight_scale"].view(*weight.shape[:-2], -1, 1))


def _nvfp4(parts: Parts) -> torch.Tensor:
    scales = parts["weight_scale"].float()
    scales *= parts["weight_scale_2"].view(*scales.shape[:-2], 1, 1)
    values = fp4_values(parts["weight"])
    return values.view(*scales.shape, -1).mul_(scales[..., None]).flatten(-2)


def fp4_values(pairs: torch.Tensor) -> torch.Tensor:
    """In float32, with one more dimension for the two of each byte."""
    return torch.nn.functional.embedding(pairs.int(), _fp4_pairs(pairs.device))


@cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    """The low half's value comes first."""
    values = [sign * magnitude for sign in (1.0, -1.0) for magnitude in FP4_MAGNITUDES]
    return torch.tensor([(low, high) for high in values for low in values], device=device)


def _codes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Along the last dimension, the lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)
    codes = (
        words.clone(memory_format=torch.contiguous_format).view(torch.uint8)[..., None] >> shifts
    )
    return codes.bitwise_and_(2**bits - 1).flatten(-2).short()


FORMATS: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "modelopt": ModelOpt,
}
