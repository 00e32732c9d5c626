"""Makes a small random model of the same architecture, and a small layout with the same axes."""

import io
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.models.model import Model
from orchestrator.planning.layout import Layout
from orchestrator.planning.megatron.rules import MTP_KEYS

MOST_RANKS = 4
SMALL_SIZES = {
    "hidden_size": 64, "n_embd": 64, "intermediate_size": 128, "n_inner": 128,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "intermediate_size_mlp": 128,
    "num_attention_heads": 4, "n_head": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "index_n_heads": 4,
    "q_lora_rank": 32, "kv_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2,
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1,
    # Of a vision tower.
    "depth": 1, "num_heads": 4, "out_hidden_size": 64,
}  # fmt: skip


def small_layout(config: Config, layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """The `parallel` section, and what it had to give up."""
    given, lost = config.parallel, []
    parallel: dict[str, Any] = given.model_dump(mode="json") | {
        "device": "cpu",
        "labels": {},
        "accelerator": None,
        "max_workers": None,
        "workers": min(given.workers, 2),
    }
    if given.engine == "fsdp":
        parallel |= {"ep": min(layout.ep, 2), "cp": min(layout.cp, 2)}
    if given.engine == "megatron":
        axes = {axis: min(getattr(layout, axis), 2) for axis in ("tp", "pp", "ep", "etp")}
        if Layout(1, **axes).replica > MOST_RANKS:  # type: ignore[arg-type]
            axes["etp"] = 1
            lost.append(f"expert tensor parallelism, which would take more than {MOST_RANKS} ranks")
        replica = Layout(1, **axes).replica  # type: ignore[arg-type]
        # Data parallelism is an axis too: it is kept where there is room.
        repeats = 2 if layout.world > layout.replica and 2 * replica <= MOST_RANKS else 1
        parallel |= {
            **axes,
            "workers": replica * repeats,
            "layout": None,
            "interleave": 2 if layout.interleave > 1 else None,
            "mtp": 0,
        }
        if given.mtp:
            lost.append("multi-token prediction, which transformers cannot build weights for")
    if given.nvme_path:
        for key in ("offload_optimizer", "offload_parameters"):
            parallel[key] = parallel[key] and "cpu"
        parallel |= {"nvme_path": None, "deepspeed": None}
        lost.append("offload to NVMe; it went to CPU memory instead")
    if options := parallel["deepspeed"]:
        parallel["deepspeed"] = {"zero_optimization": options.get("zero_optimization", {})}
    return parallel, lost


def write_small_model(model: Model, folder: Path, least_layers: int) -> int:
    """Returns its number of layers. The vocabulary and the width of a head stay as they are."""
    import torch
    import transformers

    trust = model.spec.trust_remote_code
    full = transformers.AutoConfig.from_pretrained(model.spec.folder, trust_remote_code=trust)
    settings = full.to_dict()
    for part in (settings, settings.get("text_config") or {}):
        part.pop("quantization_config", None)
    if not trust:
        settings.pop("auto_map", None)
    _shrink(settings, least_layers)
    small = type(full).from_dict(settings)
    wrapped = small.get_text_config() is not small
    builder = (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    built = builder.from_config(small, dtype=torch.float32, trust_remote_code=trust)
    # Saving draws a progress bar, and imports DeepSpeed, which greets.
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        built.save_pretrained(folder)
    model.template.tokenizer.save_pretrained(folder)
    return int(small.get_text_config().num_hidden_layers)


def _shrink(settings: dict[str, Any], least_layers: int) -> None:
    for key, inner in settings.items():
        if key.endswith("_config") and isinstance(inner, dict):
            _shrink(inner, least_layers)
    heads, shared = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    for key, size in SMALL_SIZES.items():
        if isinstance(settings.get(key), int):
            settings[key] = min(settings[key], size)
    if heads and shared:
        settings["num_key_value_heads"] = (
            settings["num_attention_heads"] if shared == heads else min(shared, 2)
        )
    settings.update({key: 0 for key in MTP_KEYS if key in settings})
    for key in settings.keys() & {"num_hidden_layers", "n_layer"}:
        _drop_layers(settings, key, least_layers)


def _drop_layers(settings: dict[str, Any], key: str, least_layers: int) -> None:
    layers = settings[key]
    per_layer = {
        name: value
        for name, value in settings.items()
        if isinstance(value, list) and len(value) == layers and "layer" in name
    }
    # The first layer of each kind, then more from the start.
    firsts: dict[str, int] = {}
    for index in range(layers):
        firsts.setdefault(repr([value[index] for value in per_layer.values()]), index)
    others = [index for index in range(layers) if index not in firsts.values()]
    kept = sorted([*firsts.values(), *others[: max(0, least_layers - len(firsts))]])
    settings[key] = len(kept)
    settings.update({name: [value[index] for index in kept] for name, value in per_layer.items()})
