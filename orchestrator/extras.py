"""Says which extra to install when a command meets a library that a laptop's install leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.errors import InputError

_IN_TRAIN_EXTRA = {
    "accelerate",
    "fsspec",
    "huggingface_hub",
    "optuna",
    "pandas",
    "peft",
    "rapidfuzz",
    "sacrebleu",
    "safetensors",
    "tensorboardX",
    "tokenizers",
    "torch",
    "transformers",
}


@contextmanager
def naming_missing_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _IN_TRAIN_EXTRA:
            raise
        raise InputError(
            f"This needs {error.name}, which is not installed here. Install raysft with its `train` "
            "extra (pip install '.[train]' in its folder), or send the job with `raysft submit`."
        ) from error
