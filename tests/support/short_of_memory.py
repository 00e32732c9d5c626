"""Makes a real worker's allocation fail in the middle of a pass that holds too many tokens.

A Ray node's workers get it by `SHORT_OF_MEMORY`, with this module among those that Ray preloads.
"""

import json
import os
import random
import sys
import time
import traceback
from pathlib import Path

import torch

from tests.support.tiny import WORDS, chat, write_jsonl

# Rows are alike, and each is a little under this long.
ROW = 64
RECOMPUTERS = ("torch/utils/checkpoint.py", "megatron/core/tensor_parallel/random.py")
_hooks = []


def even_rows(folder):
    """Overrides for six steps of 8 rows."""
    chance = random.Random(0)

    def rows(name, count):
        texts = ([" ".join(chance.choices(WORDS, k=20)) for _ in "qa"] for _ in range(count))
        return f"data.{name}={write_jsonl(folder / f'{name}.jsonl', [chat(*t) for t in texts])}"

    return [rows("train", 16), rows("validation", 8), "train.global_batch=8"]


def node_environment(**shortage):
    return {
        "SHORT_OF_MEMORY": json.dumps(shortage),
        "RAY_preload_python_modules": __name__,
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }


def install(*_, rows, rank=None, where="forward", from_step=0, echo=False):
    """There is room for `rows` rows, and with recompute for four times as many. With `echo`, the
    other ranks fail first, as when NCCL itself has run out on this one."""

    def fail(*_):
        if rank not in (None, torch.distributed.get_rank()):
            if echo:
                raise RuntimeError("NCCL error: ncclRemoteError: remote process exited")
            return
        time.sleep(echo)
        torch.empty(2**60, dtype=torch.uint8)

    def check(module, _inputs, output):
        if not type(module).__name__.endswith("MLP"):
            return
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        frames = {frame.f_code.co_name: frame for frame in stack}
        caller, local = ("validate", "step") if where == "validation" else ("_step", "number")
        if caller not in frames or frames[caller].f_locals[local] < from_step:
            return
        recomputed = any(frame.f_code.co_filename.endswith(RECOMPUTERS) for frame in stack)
        room = rows * ROW * (4 if recomputed and where != "validation" else 1)
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.shape[:-1].numel() > room:
            hidden.register_hook(fail) if where == "backward" else fail()

    uninstall()
    _hooks.append(torch.nn.modules.module.register_module_forward_hook(check))


def uninstall(*_):
    while _hooks:
        _hooks.pop().remove()


if shortage := os.environ.get("SHORT_OF_MEMORY"):
    install(**json.loads(shortage))
