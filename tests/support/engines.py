"""An engine with a job's parts on it, to be driven by hand in a worker of `gloo.run_on`."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenSequence
from trainers.engines.factory import create_engine
from trainers.job import EngineSpec, ModelSpec, OptimizerSpec
from trainers.modeling.adapter import Adapter
from trainers.modeling.forward import StepMode, scoring

SPECS = {
    "ddp": EngineSpec("ddp"),
    "fsdp": EngineSpec("fsdp"),
    "zero1": EngineSpec("deepspeed", 1),
    "zero2": EngineSpec("deepspeed", 2),
    "zero3": EngineSpec("deepspeed", 3),
    "zero1-offload": EngineSpec("deepspeed", 1, "cpu"),
    "zero2-offload": EngineSpec("deepspeed", 2, "cpu"),
    "zero3-offload": EngineSpec("deepspeed", 3, "cpu", "cpu"),
}
# With no momentum, the first moment is the last gradient.
OPTIMIZER = OptimizerSpec(1e-3, betas=(0.0, 0.999), max_grad_norm=None)


def loaded(folder, spec, dtype, ranks, *, full):
    engine = create_engine(spec, ranks, dtype, full=full)
    engine.load(ModelSpec(folder), ())
    return engine


@contextmanager
def training(engine, lora, optimizer=OPTIMIZER):
    """Gives the trained parameters by name. Rows are padded."""
    with ExitStack() as cleanup:
        if lora is None:
            engine.model.requires_grad_(True)
        else:
            adapter = Adapter(engine.model, lora, 0, engine.ranks.device, engine.read)
            cleanup.callback(adapter.remove)
        trained = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
        engine.start(list(trained.values()), optimizer)
        cleanup.callback(engine.finish)
        cleanup.enter_context(scoring(engine.model, StepMode(False, True), engine.dtype))
        engine.model.train()
        yield trained


def random_batch(seed, length, device):
    tokens = np.random.RandomState(seed).randint(3, 300, length)
    return Batch([TokenSequence(tokens, np.arange(length) > 0)], device, packed=False)


class Collectives(TorchDispatchMode):
    """Notes each collective that torch runs: its name, and its largest tensor's dtype and size."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A sharded tensor first becomes plain ones.
        if func.namespace == "c10d":
            flat = [t for arg in args for t in (arg if isinstance(arg, list) else [arg])]
            if tensors := [t for t in flat if isinstance(t, torch.Tensor)]:
                largest = max(tensors, key=torch.numel)
                self.seen.append((func.__name__, largest.dtype, largest.numel()))
        return func(*args, **kwargs or {})
