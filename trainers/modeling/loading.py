"""Loads a base model: whole, quantized, or cut into shards as its tensors are read."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedModel,
    modeling_utils,
)

from trainers.events import WorkerError
from trainers.job import ModelSpec
from trainers.kernels.linear_attention import keep_kernels_off_the_cpu
from trainers.memory_use import keep_freed_tensors, return_freed_tensors
from trainers.modeling.module_map import map_modules
from trainers.modeling.precision import float32_names, mark_float32
from trainers.modeling.quantization import nf4_config, steady_nf4_layers
from trainers.modeling.quantized_experts import Owned, QuantizedExperts, packable_experts
from trainers.modeling.quantized_linears import QuantizedLinears
from trainers.storage.model_files import folder_with_weights, weight_files
from trainers.storage.quantized_formats import format_of
from trainers.storage.stored_tensors import StoredTensors

Cut = Callable[[str, nn.Parameter], torch.Tensor]
"""Takes the end of a parameter's name, and its value."""
NO_READ_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"
# NVIDIA's older files say here, and not in config.json, how they are quantized.
MODELOPT_FILE = "hf_quant_config.json"


def compute_dtype(requested: str, device: torch.device) -> torch.dtype:
    if requested != "auto":
        return getattr(torch, requested)
    if device.type == "cpu":
        return torch.float32
    return (
        torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    )


def skeleton(
    folder: Path, trust_remote_code: bool, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """The model with shapes and no values. Of a multimodal one, the text part where it has a class."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, trust_remote_code=trust_remote_code, **({"dtype": dtype} if dtype else {})
        )
    parts = (config, config.get_text_config())
    stored = next(
        filter(None, (getattr(part, "quantization_config", None) for part in parts)), None
    )
    if not stored and (folder / MODELOPT_FILE).exists():
        stored = json.loads((folder / MODELOPT_FILE).read_bytes())["quantization"]
        stored["quant_method"] = "modelopt"
    if stored:
        model.config.quantization_config = stored
    return model


def load_model(
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    *,
    unquantized: tuple[str, ...] = (),
    cut: Cut | None = None,
    owned: Owned = range,
    masters: bool = False,
    packs: bool = True,
) -> PreTrainedModel:
    """With `cut`, each parameter is a placeholder of the right shape; see `shard_of`.

    With `masters`, all parameters are float32, for a model that will compute in `dtype`. Then, or
    without `packs`, all the weights of quantized files are unpacked.
    """
    folder = folder_with_weights(spec)
    shapes = skeleton(folder, spec.trust_remote_code, dtype)
    kept = float32_names(shapes, dtype)

    def dtype_of(name: str, tensor: torch.Tensor) -> torch.dtype:
        """transformers leaves some tensors of an FP8 file in the dtype that they are stored in."""
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return tensor.dtype
        master = masters and isinstance(tensor, nn.Parameter)
        return torch.float32 if master or name in kept else dtype

    stored, packs = getattr(shapes.config, "quantization_config", None), packs and not masters
    files, own_format = partial(StoredTensors, weight_files(folder), stored), format_of(stored)
    options: dict[str, Any] = {}
    if spec.quantize:
        options["quantization_config"] = nf4_config(shapes, map_modules(shapes), dtype, unquantized)
    elif own_format:
        options["config"] = _as_if_unquantized(folder, spec.trust_remote_code)
    elif stored:
        kind = Mxfp4Config if stored["quant_method"] == "mxfp4" else FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    linears = QuantizedLinears(shapes, files()) if own_format else None
    nf4, experts = bool(spec.quantize and spec.quantize_experts), None
    if (own_format or (packs and (nf4 or stored))) and packable_experts(shapes):
        experts = QuantizedExperts(shapes, folder, files(), nf4=nf4)
    with _cutting(cut, dtype_of):
        with ExitStack() as building:
            for ours in (linears, experts):
                building.enter_context(ours.left_out() if ours else nullcontext())
            model, report = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=torch.float32 if masters else dtype,
                device_map={"": device},
                use_safetensors=True,
                trust_remote_code=spec.trust_remote_code,
                output_loading_info=True,
                **options,
            )
        if experts:
            experts.fill(model, dtype, device, owned if cut else None, unpack=not packs)
        if linears:
            linears.fill(model, dtype, device, kept if packs else None)
    if missing := sorted(report["missing_keys"]):
        raise WorkerError(
            f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}; they "
            "would be random. Check that config.json and the weights belong together."
        )
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(dtype_of(name, parameter))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, buffer.to(device, dtype_of(name, buffer)))
    mark_float32(model, kept)
    keep_kernels_off_the_cpu(model)
    if spec.quantize:
        steady_nf4_layers(model, device)
    if hasattr(model.config, "output_router_logits"):
        model.config.output_router_logits = False
    if cut is None and device.type == "cpu":
        keep_freed_tensors()
    model.requires_grad_(False)
    return model


def _as_if_unquantized(folder: Path, trust_remote_code: bool) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def shard_of(placeholder: torch.Tensor) -> torch.Tensor:
    return vars(placeholder)["shard"]


def replace_parameters(model: nn.Module, new: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Tied parameters stay tied."""
    replacements = {parameter: new(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[parameter])


@contextmanager
def _cutting(
    cut: Cut | None, dtype_of: Callable[[str, torch.Tensor], torch.dtype]
) -> Iterator[None]:
    """Meets each parameter as transformers sets it, after its renaming, fusing and dequantizing."""
    if cut is None:
        yield
        return
    return_freed_tensors()
    busy = False
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}

    def adopt(parent: nn.Module, name: str, child: nn.Module) -> None:
        parents[child] = (parent, name)

    def swap(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        nonlocal busy
        if busy or parameter.is_meta or "shard" in vars(parameter):
            return None
        while module in parents:
            module, step = parents[module]
            name = f"{step}.{name}"
        parameter.data = parameter.data.to(dtype_of(name, parameter))
        empty = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        placeholder = nn.Parameter(empty, requires_grad=False)
        busy = True
        try:
            vars(placeholder).update(shard=cut(name, parameter), _is_hf_initialized=True)
        finally:
            busy = False
        return placeholder

    with (
        _one_tensor_at_a_time(),
        nn.modules.module.register_module_module_registration_hook(adopt),
        nn.modules.module.register_module_parameter_registration_hook(swap),  # type: ignore[arg-type]
    ):
        yield


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Otherwise transformers reads ahead without limit, into room that it reserves on the GPU for
    the whole model. It has no switch for the latter."""
    reserve, setting = modeling_utils.caching_allocator_warmup, os.environ.get(NO_READ_AHEAD, "0")
    modeling_utils.caching_allocator_warmup, os.environ[NO_READ_AHEAD] = lambda *_: None, "1"
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup, os.environ[NO_READ_AHEAD] = reserve, setting
