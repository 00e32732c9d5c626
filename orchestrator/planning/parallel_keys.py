"""The keys of `parallel` that make a layout: putting them into a config, and writing them out."""

from typing import Any

from orchestrator.config.loading import load
from orchestrator.config.schema import Config

PLACEMENT_KEYS = (
    "device", "labels", "accelerator", "wait_minutes", "retries", "hang_minutes", "check_memory",
)  # fmt: skip
LAYOUT_KEYS = ("engine", "zero", "hybrid", "workers", "tp", "pp", "ep", "cp", "mtp")
OFFLOAD_KEYS = ("offload_optimizer", "offload_parameters")


def with_layout(config: Config, choice: dict[str, Any]) -> Config:
    kept = {key: getattr(config.parallel, key) for key in PLACEMENT_KEYS}
    if choice["engine"] == "megatron":
        kept |= {"mtp": config.parallel.mtp, "megatron": config.parallel.megatron}
    if (most := config.parallel.max_workers) and not choice.get("hybrid"):
        kept["max_workers"] = max(most, choice["workers"])
    return load(config, {"parallel": {**kept, **choice}})


def layout_keys(config: Config) -> dict[str, Any]:
    """Those that tell this layout from the defaults."""
    parallel = config.parallel
    return {
        key: value
        for key in (*LAYOUT_KEYS, *OFFLOAD_KEYS)
        if (value := getattr(parallel, key)) != type(parallel).model_fields[key].default
        or key in ("engine", "workers")
    }


def flow_style(config: Config) -> str:
    """As it would be written after `parallel:`."""
    pairs = (f"{key}: {str(value).lower()}" for key, value in layout_keys(config).items())
    return f"{{{', '.join(pairs)}}}"
