"""What Megatron cannot do with a given model, or would do wrongly. Each refusal names the fix."""

import json
import re
from importlib import metadata
from pathlib import Path

from safetensors import SafetensorError, safe_open

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.planning.dividing import check_experts_divide, indivisible, nearest_worlds
from orchestrator.planning.layout import Layout
from orchestrator.planning.megatron.pipeline import (
    check_stages,
    derive_stages,
    format_stages,
    parse_stages,
)
from orchestrator.planning.megatron.software import OTHER_ENGINES, core_version
from orchestrator.planning.shape import ModelShape
from trainers.megatron.arguments import FUSED_TARGETS
from trainers.storage.model_files import INDEX_FILE, SINGLE_FILE

# Those that both transformers and mcore-bridge 1.6 have. Asking the bridge takes a quarter of a
# minute and Transformer Engine; a test holds this list to its registry.
ARCHITECTURES = (
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "dots1", "ernie4_5", "ernie4_5_moe",
    "glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "gpt_oss", "llama", "minimax_m2", "olmoe",
    "qwen2", "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next",
)  # fmt: skip
HEAD_KEYS = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
ATTENTION_TARGETS = (
    "linear_qkv", "linear_proj", "linear_q_proj", "linear_q_down_proj", "linear_q_up_proj",
    "linear_kv_proj", "linear_kv_down_proj", "linear_kv_up_proj", "in_proj", "out_proj",
)  # fmt: skip
GROUPS = {
    "all-linear": ("all-linear",),
    "attention": ATTENTION_TARGETS,
    "experts": ("experts.linear_fc1", "experts.linear_fc2"),
}
FIRST_SOUND_CORE = (0, 19)
MTP_UNCHECKED = (
    "parallel.mtp: there is no weight index here, so the MTP weights were not looked for. "
    "To train, download the model first, or set parallel.mtp=0."
)


def megatron_layout(config: Config, shape: ModelShape) -> Layout:
    parallel = config.parallel
    if shape.kind not in ARCHITECTURES:
        raise InputError(
            f"parallel.engine: Megatron does not know the architecture {shape.kind}. Use {OTHER_ENGINES}. "
            f"It knows {', '.join(ARCHITECTURES)}."
        )
    axes = {axis: getattr(parallel, axis) for axis in ("tp", "cp", "pp", "ep", "etp")}
    _check_tensor_parallel(shape, parallel.tp)
    _check_experts(shape, parallel.ep, parallel.etp, lora=config.lora is not None)
    layout = Layout(parallel.workers, **axes, stages=_stages(config, len(shape.layers)))
    _check_world(layout, config)
    at_risk = shape.experts and layout.ep == 1 and layout.tp != layout.etp
    if at_risk and (core := core_version()) and core < FIRST_SOUND_CORE:
        raise InputError(
            f"parallel.tp: with tp={layout.tp} and ep=1, megatron-core {metadata.version('megatron-core')} "
            "trains a mixture of experts wrongly, with no error. Set parallel.ep to "
            f"{layout.tp}, or install megatron-core 0.19, which needs Python 3.12."
        )
    return layout


def _check_tensor_parallel(shape: ModelShape, tp: int) -> None:
    if tp > 1 and shape.kind == "deepseek_v4":
        raise InputError(
            "parallel.tp: DeepSeek V4's attention cannot be split. Set parallel.tp=1, and spread "
            "the model with parallel.ep and parallel.pp."
        )
    counts = {key: n for key in HEAD_KEYS if (n := getattr(shape.text_config, key, None))}
    for matrix in shape.matrices:
        if matrix.name.endswith(".down_proj") and not matrix.routed:
            counts["intermediate size"] = matrix.inputs
    for key, count in counts.items():
        if count % tp:
            raise indivisible("parallel.tp", tp, f"{count} ({key})", *counts.values())


def _check_experts(shape: ModelShape, ep: int, etp: int, *, lora: bool) -> None:
    if not shape.experts and ep * etp > 1:
        key = "parallel.ep" if ep > 1 else "parallel.etp"
        raise InputError(
            f"{key}: this model has no experts. Set it to 1, and use parallel.tp or parallel.pp."
        )
    check_experts_divide(shape.experts, ep)
    if etp > 1 and lora:
        raise InputError(
            "parallel.etp: Megatron's LoRA cannot split an expert. Set it to 1, and raise parallel.ep."
        )
    widths = {min(m.inputs, m.outputs) for m in shape.matrices if m.routed}
    if any(width % etp for width in widths):
        raise indivisible("parallel.etp", etp, "expert size", *widths)


def _stages(config: Config, layers: int) -> tuple[str, ...]:
    parallel = config.parallel
    chunks = parallel.pp * (parallel.interleave or 1)
    if chunks > parallel.pp == 1:
        raise InputError("parallel.interleave: needs a pipeline. Set parallel.pp to 2 or more.")
    if chunks > layers:
        raise InputError(
            f"parallel.pp: {chunks} stages are more than the model's {layers} layers. Use fewer."
        )
    derived = derive_stages(layers, chunks, parallel.mtp)
    if parallel.layout is None:
        return derived
    try:
        stages = parse_stages(parallel.layout)
        check_stages(stages, layers, parallel.pp, parallel.mtp)
        if parallel.interleave and len(stages) != chunks:
            raise ValueError(
                f"has {len(stages)} stages, and parallel.pp x parallel.interleave is {chunks}"
            )
    except ValueError as error:
        raise InputError(
            f"parallel.layout: {error}. Leave it out, or write {format_stages(derived)}."
        ) from None
    return stages


def _check_world(layout: Layout, config: Config) -> None:
    if layout.world % layout.replica:
        raise InputError(
            f"parallel.workers: {layout.world} is not a multiple of both tp x cp x pp = "
            f"{layout.tp * layout.cp * layout.pp} and etp x ep x pp = {layout.etp * layout.ep * layout.pp}. "
            f"Use {nearest_worlds(layout)}."
        )
    train, micro = config.train, config.train.micro_batch or 1
    if train.global_batch % (unit := micro * layout.dense_dp):
        raise InputError(
            f"train.global_batch: {train.global_batch} is not a multiple of micro-batch {micro} x dense DP "
            f"{layout.dense_dp}, so some GPUs would wait. Use {train.global_batch + -train.global_batch % unit}, "
            "or fewer workers."
        )


def megatron_targets(config: Config) -> tuple[str, ...]:
    """`lora.targets` by Megatron's names."""
    wanted = config.lora.targets if config.lora else []
    targets = [name for target in wanted for name in GROUPS.get(target, ())]
    unplaced = set(wanted) - GROUPS.keys()
    for fused, members in FUSED_TARGETS.items():
        if unplaced.issuperset(members):
            targets.append(fused)
            unplaced -= set(members)
    if unplaced:
        sets = "; ".join(" + ".join(members) for members in FUSED_TARGETS.values())
        raise InputError(
            f"lora.targets: Megatron fuses layers, and cannot adapt {', '.join(sorted(unplaced))} alone. "
            f"It takes {', '.join(GROUPS)}, or these sets: {sets}."
        )
    return tuple(targets)


def check_mtp(mtp: int, shape: ModelShape, folder: Path) -> str | None:
    """Megatron would start missing MTP layers from random weights. Says so if it cannot tell."""
    if not mtp:
        return None
    names = _weight_names(folder)
    if names is None:
        present = max(getattr(shape.text_config, key, None) or 0 for key in MTP_KEYS)
    else:
        listed = "\n".join(names)
        own = set(re.findall(r"(?m)(?:^|\.)mtp\.(?:layers\.)?(\d+)\.", listed))
        layers = set(re.findall(r"(?m)^model\.layers\.(\d+)\.", listed))
        present = len(own) + sum(int(index) >= len(shape.layers) for index in layers)
    if present < mtp:
        where = "config.json declares" if names is None else "weight index holds"
        raise InputError(
            f"parallel.mtp: is {mtp}, and the model's {where} {present} MTP layers. Set parallel.mtp={present}."
        )
    return None if names else MTP_UNCHECKED


def _weight_names(folder: Path) -> list[str] | None:
    try:
        if (folder / INDEX_FILE).exists():
            return list(json.loads((folder / INDEX_FILE).read_text())["weight_map"])
        with safe_open(folder / SINGLE_FILE, "numpy") as file:
            return file.keys()
    except (OSError, ValueError, KeyError, SafetensorError):
        return None
