"""What the fork server of `gloo` imports once, so that none of its processes has to."""

import gc
from importlib import import_module

MODULES = (
    "trainers.worker",
    "trainers.engines.fsdp",
    "trainers.engines.deepspeed",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "pandas",  # pyarrow imports it when an array is first read.
    "datasets",  # The largest part of ms-swift that changes no other library.
    # A job that is a function brings its test's module.
    "pytest",
    "hypothesis.strategies",
)

gc.disable()  # Importing makes a million objects, and no garbage.
try:
    for module in MODULES:
        import_module(module)
finally:
    gc.freeze()
    gc.enable()
