"""Which bases that were quantized beforehand can be trained, and what their weights take."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.errors import InputError, first_line
from orchestrator.models.model import Model
from trainers.events import WorkerError

USUAL_BLOCK = 64
SCALE_AND_ZERO_BYTES = 2.5


def check_quantized_files(config: Config, model: Model) -> None:
    if not (stored := model.quantization):
        return
    from trainers.storage.quantized_formats import LIBRARIES, format_of, method_of

    method = method_of(stored)
    told = f"model.path: {config.model.path} is already quantized ({method})"
    instead = "Name the unquantized model, with model.quantize=nf4 if memory is short."
    if config.model.quantize:
        raise InputError(f"{told}. Set model.quantize=null, and it trains as it is.")
    if config.parallel.engine == "megatron" and method != "fp8":
        raise InputError(f"{told}, and Megatron reads only FP8. Set parallel.engine=fsdp.")
    if (module := LIBRARIES.get(method)) and find_spec(module) is None:
        raise InputError(f"{told}, which needs {module}. Install raysft with its `qlora` extra.")
    try:
        own_format = format_of(stored)
    except (WorkerError, ValueError) as error:
        raise InputError(f"{told}, and {first_line(error).rstrip('.')}. {instead}") from None
    if own_format and not _has_usual_layers(model.skeleton):
        raise InputError(f"{told}, and raysft cannot unpack into its kind of layers. {instead}")


def _has_usual_layers(skeleton: Any) -> bool:
    from trainers.modeling.module_map import map_modules
    from trainers.modeling.quantized_experts import packable_experts

    found = map_modules(skeleton)
    transposed = any(hasattr(skeleton.get_submodule(name), "nf") for name in found.linears)
    return not transposed and (not found.expert_parameters or bool(packable_experts(skeleton)))


def stored_bytes(stored: Mapping[str, Any]) -> float | None:
    """For each quantized weight with its scales; None for the files that transformers unpacks."""
    from trainers.storage.quantized_formats import method_of

    if (method := method_of(stored)) == "bitsandbytes":
        nested = stored.get("bnb_4bit_use_double_quant")
        return 1 if stored.get("load_in_8bit") else 1 / 2 + (1 if nested else 4) / USUAL_BLOCK
    if method == "modelopt":
        return 1 / 2 + 1 / 16 if stored.get("quant_algo") == "NVFP4" else 1
    if method == "compressed-tensors":
        groups = (
            group.get("weights") or {} for group in (stored.get("config_groups") or {}).values()
        )
        return max((_with_scales(own.get("num_bits"), own) for own in groups), default=None)
    return _with_scales(stored.get("bits"), stored) if method in ("gptq", "awq") else None


def _with_scales(bits: int | None, settings: Mapping[str, Any]) -> float:
    group = settings.get("group_size") or -1
    scales = 1 if settings.get("type") == "float" else SCALE_AND_ZERO_BYTES
    return (bits or 16) / 8 + (scales / group if group > 0 else 0)
