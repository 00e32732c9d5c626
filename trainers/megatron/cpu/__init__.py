"""Runs Megatron on CPU and gloo, for tests and rehearsals. Never imported on a GPU.

megatron-core asks for CUDA by name and for Transformer Engine's layers. `devices` answers the first
with the CPU, and `engine` the second with plain torch. Everything above those two is Megatron's own.
"""

import importlib
import logging
import sys
from functools import cache
from types import ModuleType
from typing import Any, NoReturn

import torch

from trainers.megatron.cpu import devices, engine

# They import Triton without a guard, for kernels that we never reach.
TRITON_USERS = (
    "mcore_bridge.model.modules.kernels.qsa_block_sparse_attn",
    "megatron.core.inference.contexts.attention_context.triton.tensor_ops",
)


class _GpuKernels(ModuleType):
    """Any function can be imported from it, and none can be called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(f"Megatron's CPU mode lacks the GPU kernel {name}")

        return refuse


@cache
def install() -> None:
    """For the rest of the process's life; call it before Megatron is imported."""
    importlib.import_module("torch._dynamo").config.disable = True
    devices.redirect_cuda()
    engine.register()
    sys.modules.update({name: _GpuKernels(name) for name in TRITON_USERS})

    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    # Megatron queues this for when CUDA starts, which it never does.
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)
    vars(moe_utils).setdefault("te_general_gemm", None)

    from swift.megatron.utils import megatron_lm_utils

    seed_host = megatron_lm_utils.set_random_seed

    def seed_tracker_too(seed: int, *options: bool) -> None:
        """ms-swift seeds Megatron's tracker only where it finds a GPU."""
        seed_host(seed, *options)
        random.model_parallel_cuda_manual_seed(seed)

    megatron_lm_utils.set_random_seed = seed_tracker_too
