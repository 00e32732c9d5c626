"""What the installed Megatron libraries have, by their versions: importing them is slow, and changes
PEFT and transformers for the whole process."""

import difflib
from importlib import metadata, resources
from importlib.util import find_spec

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.planning.shape import ModelShape
from trainers.megatron.arguments import NEEDS_TRANSFORMER_ENGINE

# A version of ms-swift, and the arguments of its `megatron sft`. A test holds it to the library.
ARGUMENTS_FILE = "arguments.txt"
OTHER_ENGINES = "parallel.engine=fsdp, or deepspeed with zero: 3"
DEEPSEEK_V4_NEEDS = (
    "No released megatron-core runs DeepSeek V4 under mcore-bridge 1.6: 0.16 to 0.19 lack its "
    "attention, and 0.20 and 0.21, which the bridge does not allow, lack the settings that it uses "
    "for hash routing and hyper-connections. On its `dev` branch the loss differs from "
    f"transformers'. Use {OTHER_ENGINES}."
)


def core_version() -> tuple[int, ...] | None:
    version = _installed("megatron-core")
    return tuple(map(int, version.split(".")[:2])) if version else None


def missing_software(config: Config, shape: ModelShape, *, on_gpu: bool) -> list[str]:
    """A warning in `plan`, and a refusal in `train`."""
    missing = []
    if not (core_version() and find_spec("swift") and find_spec("mcore_bridge")):
        missing.append(
            "parallel.engine=megatron needs ms-swift. Install raysft with its `megatron` extra."
        )
    if on_gpu and not find_spec("transformer_engine"):
        missing.append(NEEDS_TRANSFORMER_ENGINE)
    if shape.kind in ("deepseek_v32", "glm_moe_dsa") and (core_version() or (0, 17)) < (0, 17):
        missing.append(f"{shape.kind} needs megatron-core 0.17 or later, which needs Python 3.12.")
    if shape.kind == "deepseek_v4":
        missing.append(DEEPSEEK_V4_NEEDS)
    if any(layer.kind == "linear_attention" for layer in shape.layers) and not find_spec("fla"):
        missing.append(
            "Megatron runs this model's linear attention with flash-linear-attention, on GPUs. Install it."
        )
    if config.parallel.cp > 1:
        missing.append(
            "parallel.cp can be planned for Megatron, but trains only with parallel.engine=fsdp."
        )
    return missing


def check_pass_through(config: Config) -> None:
    version, *known = resources.files(__package__).joinpath(ARGUMENTS_FILE).read_text().split()
    for name in sorted(config.parallel.megatron.keys() - known):
        nearest = difflib.get_close_matches(name, known, 1, 0)[0]
        doubt = (
            f"parallel.megatron: ms-swift {version} has no argument {name}. Did you mean {nearest}?"
        )
        if _installed("ms-swift") == version:
            raise InputError(doubt)
        events.warn(doubt)  # Another version may have it.


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
