"""The versions that a run's record keeps, and that `doctor` compares between nodes."""

import platform
from contextlib import suppress
from importlib import metadata

LIBRARIES = (
    "raysft", "torch", "transformers", "tokenizers", "peft", "ray", "deepspeed", "bitsandbytes",
    "ms-swift", "megatron-core", "transformer-engine", "flash-linear-attention", "causal-conv1d",
)  # fmt: skip


def versions() -> dict[str, str]:
    """Of Python, and of the libraries that are installed. None is imported."""
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
