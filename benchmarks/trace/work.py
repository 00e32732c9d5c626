"""Counts the work in one LoRA pass at full size, for raysft and for transformers with PEFT. It needs no GPU.

    python -m benchmarks.trace.work [--explain N] [--recompute] [MODEL ...]

A pass is the forward and backward of four rows of 2,048 tokens, all trained on, with rank 16 on every
linear layer and expert. Every operation counts as one launch, which reads its inputs and writes its
outputs once. A GPU's caches, and the extra launches inside a library's call, are not seen.
"""

import argparse
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from benchmarks.shapes import EXPERTS, LINEAR, LLAMA, config_of
from benchmarks.trace import kernels, values
from benchmarks.trace.tensors import FakeTensors
from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenSequence
from trainers.job import LoraSpec
from trainers.modeling.adapter import Adapter
from trainers.modeling.forward import scoring
from trainers.modeling.module_map import map_modules

ROWS, LENGTH, RANK = 4, 2048, 16
CPU = torch.device("cpu")
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm")
OVERWRITING = ("copy_", "fill_", "zero_")
# These touch only the rows that their indices name.
INDEXING = ("embedding", "gather", "index", "index_select", "scatter_", "scatter_add_")


class Work:
    def __init__(self):
        self.launches, self.moved, self.operations, self.waits = Counter(), Counter(), 0, 0

    def count(self, func, inputs, outputs):
        name = func if isinstance(func, str) else func.overloadpacket.__name__
        read, written = (
            [t for t in tree_leaves(side) if isinstance(t, torch.Tensor)]
            for side in (inputs, outputs)
        )
        if any(tensor.is_meta for tensor in read + written):
            return
        if name in ("_local_scalar_dense", "nonzero"):
            self.waits += 1
            return
        if name in PRODUCTS:
            left, right = [tensor for tensor in read if tensor.is_floating_point()][-2:]
            self.operations += 2 * left.numel() * right.shape[-1]
        if name in OVERWRITING or (name in PRODUCTS and inputs[1].get("beta") == 0):
            read = read[1:]
        elif name in INDEXING:
            written = read[-1:] if name.endswith("_") else written
            read = written
        self.launches[name] += 1
        self.moved[name] += sum(map(_bytes, read + written))

    def line(self):
        inside = sum(size for name, size in self.moved.items() if name in PRODUCTS)
        attention = sum(
            size for name, size in self.moved.items() if "attn" in name or "attention" in name
        )
        others = self.moved.total() - inside - attention
        sizes = (f"{size / 1e9:,.0f} GB" for size in (inside, attention, others))
        return (
            f"{self.operations / 1e12:.0f}",
            *sizes,
            f"{self.launches.total():,}",
            str(self.waits),
        )


def _bytes(tensor):
    """An expanded tensor is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.itemsize


def with_raysft(model, linears, experts, tokens, cleanup):
    Adapter(model, LoraSpec(RANK, 2 * RANK, linears, experts), 0, CPU, torch.Tensor.detach)
    cleanup.enter_context(scoring(model, values.probed_mode(model.config), torch.bfloat16))
    batch = Batch([TokenSequence(row, np.arange(LENGTH) > 0) for row in tokens], CPU, packed=True)
    return lambda: -model(batch).log_probs.sum()


def with_peft(model, linears, experts, tokens, _cleanup):
    config = LoraConfig(r=RANK, target_modules=linears, target_parameters=experts or None)
    adapted, ids = get_peft_model(model, config), torch.tensor(tokens)
    return lambda: adapted(input_ids=ids, labels=ids, use_cache=False).loss


def trace(name, prepare, recompute):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(name), dtype=torch.bfloat16)
    fake, found, work = FakeTensors(), map_modules(model), Work()
    kernels.install(fake)
    kernels.install_linear_attention(type(model), delta_rule=True, convolution=True)
    values.install(fake)
    fake.install()
    model.to_empty(device=CPU).requires_grad_(False).train()
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = np.random.RandomState(0).randint(1000, size=(ROWS, LENGTH))
    with ExitStack() as cleanup:
        loss = prepare(model, tuple(found.linears), tuple(found.expert_parameters), tokens, cleanup)
        loss().backward()  # What is tried or cached once is no part of a pass.
        model.zero_grad()
        fake.observer = work.count
        loss().backward()
    return work


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.trace.work", description=__doc__)
    parser.add_argument("models", nargs="*", default=[LLAMA, LINEAR, EXPERTS])
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--explain", type=int, default=0, help="List the N that move the most.")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sizes = "TFLOP in products | Moved by them | By attention | By all else"
    print(f"| Model | Trainer | {sizes} | Launches | Host waits |")
    print("| --- " * 8 + "|")
    for name in options.models:
        for trainer, prepare in {"raysft": with_raysft, "transformers, PEFT": with_peft}.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                work = process.submit(trace, name, prepare, options.recompute).result()
            print(f"| {' | '.join([name, trainer, *work.line()])} |", flush=True)
            for operation, size in work.moved.most_common(options.explain):
                print(f"  {size / 1e9:8.1f} GB in {work.launches[operation]:5} x {operation}")


if __name__ == "__main__":
    main()
