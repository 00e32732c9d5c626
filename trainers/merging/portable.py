"""Rewrites an adapter where serving engines would load it without a word, and apply it wrongly."""

import json
import math
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from peft.tuners.lora import LoraLayer
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedModel

from trainers.checkpoints.tensor_files import save_tensors
from trainers.job import ModelSpec
from trainers.merging.changes import PREFIX, adapted_weight, check_fit, on_skeleton
from trainers.modeling.adapter import CONFIG_FILE, WEIGHTS_FILE, read_spec
from trainers.modeling.targets import shortest_suffixes
from trainers.storage.stored_tensors import StoredTensors


def fold_rslora(folder: Path) -> bool:
    """The same scale as a plain alpha, since SGLang does not read `use_rslora`."""
    config = json.loads((folder / CONFIG_FILE).read_text())
    if not config["use_rslora"]:
        return False
    _amend(folder, use_rslora=False, lora_alpha=config["lora_alpha"] * math.sqrt(config["r"]))
    return True


def name_base(folder: Path, base: ModelSpec) -> None:
    """It may have moved since training."""
    _amend(folder, base_model_name_or_path=base.hub_id or str(base.folder), revision=base.revision)


def _amend(folder: Path, **values: object) -> None:
    file = folder / CONFIG_FILE
    file.write_text(json.dumps({**json.loads(file.read_text()), **values}, indent=2))


def may_be_wrapped(model_type: str | None) -> bool:
    """Whether a model of this type has a text part with other names than its own."""
    known = model_type in CONFIG_MAPPING
    return known and "text_config" in CONFIG_MAPPING[model_type].sub_configs


def published_wrapper(base: ModelSpec, skeleton: PreTrainedModel) -> PreTrainedModel | None:
    """The multimodal model, on the meta device, of which only the text part was trained."""
    config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
    kind = getattr(transformers, (config.architectures or ["None"])[0], None)
    if kind is None or isinstance(skeleton, kind) or config.get_text_config() is config:
        return None
    with torch.device("meta"):
        return kind(config)


def move_into_wrapper(
    folder: Path, skeleton: PreTrainedModel, wrapper: PreTrainedModel, base: ModelSpec
) -> None:
    """Servers load the whole model, where the text part's own names match nothing."""
    old, new = _decoder_prefix(skeleton), _decoder_prefix(wrapper)

    def moved(name: str) -> str:
        return new + name.removeprefix(old) if name.startswith(old) else name

    spec = read_spec(folder)
    saved = {moved(n) for n, _ in skeleton.named_modules() if n.endswith(spec.saved_modules)}
    adapter = on_skeleton(skeleton, spec)
    layers = [(n, layer) for n, layer in skeleton.named_modules() if isinstance(layer, LoraLayer)]
    adapter.remove()
    weights = {moved(adapted_weight(name, layer)) for name, layer in layers}
    experts = {name for name in weights if not name.endswith(".weight")}
    linears = {name.removesuffix(".weight") for name in weights - experts}
    modules = [name for name, _ in wrapper.named_modules()]
    spec = replace(
        spec,
        modules=shortest_suffixes(linears, modules),
        expert_parameters=shortest_suffixes(experts, list(wrapper.state_dict())),
        saved_modules=shortest_suffixes(saved, modules, whole_parts=False),
    )
    trained = StoredTensors([folder / WEIGHTS_FILE])
    tensors = {
        PREFIX + moved(n.removeprefix(PREFIX)): trained.read(n).clone() for n in trained.shapes
    }
    adapter = on_skeleton(wrapper, spec)
    check_fit(adapter, {name: tensor.shape for name, tensor in tensors.items()}, folder)
    save_tensors(folder / WEIGHTS_FILE, tensors)
    adapter.write_config(folder, base)


def _decoder_prefix(model: PreTrainedModel) -> str:
    decoder = model.get_decoder()
    return next(f"{name}." for name, module in model.named_modules() if module is decoder)
