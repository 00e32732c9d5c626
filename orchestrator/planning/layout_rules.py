"""A config's layout, if its model allows it. Each refusal names the fix."""

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.planning.dividing import check_experts_divide, indivisible, nearest_worlds
from orchestrator.planning.layout import Layout
from orchestrator.planning.megatron.rules import megatron_layout
from orchestrator.planning.shape import ModelShape

# Others may mix tokens outside their attention, which the probe could miss in half precision.
DIVISIBLE_ROWS = (
    "deepseek_v4", "gemma2", "gpt_oss", "granite", "granitemoe", "llama", "mistral", "mixtral", "qwen2",
    "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe",
)  # fmt: skip


def layout_of(config: Config, shape: ModelShape) -> Layout:
    parallel = config.parallel
    if parallel.engine == "megatron":
        return megatron_layout(config, shape)
    layout = Layout(parallel.workers, ep=parallel.ep, cp=parallel.cp)
    if layout.ep > 1:
        _check_experts(shape, layout.ep)
    if layout.cp > 1:
        _check_heads(shape, layout.cp)
    if layout.world % layout.replica:
        raise InputError(
            f"parallel.workers: {layout.world} is not a multiple of both ep = {layout.ep} and "
            f"cp = {layout.cp}. Use {nearest_worlds(layout)}."
        )
    return layout


def _check_experts(shape: ModelShape, ep: int) -> None:
    if not shape.experts:
        raise InputError("parallel.ep: this model has no experts. Set it to 1.")
    if not shape.standard_experts:
        raise InputError(
            "parallel.ep: this model's experts have code of their own, which FSDP2 can shard but "
            "not divide. Set it to 1."
        )
    check_experts_divide(shape.experts, ep)


def _check_heads(shape: ModelShape, cp: int) -> None:
    if shape.kind not in DIVISIBLE_ROWS:
        raise InputError(
            f"parallel.cp: the rows of {shape.kind} cannot be divided. Set it to 1. It works with "
            f"{', '.join(DIVISIBLE_ROWS)}."
        )
    counts = [shape.heads, *filter(None, [getattr(shape.text_config, "linear_num_key_heads", 0)])]
    if any(count % cp for count in counts):
        raise indivisible("parallel.cp", cp, f"{' and '.join(map(str, counts))} heads", *counts)
