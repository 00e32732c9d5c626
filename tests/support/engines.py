"""Jobs with no driver, and an engine to be driven by hand, for a worker of `gloo.run_on`."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainers.batching.batches import Batch
from trainers.batching.tokens import SCHEMA, TokenSequence
from trainers.engines.factory import create_engine
from trainers.events import Measured
from trainers.job import EngineSpec, ModelSpec, OptimizerSpec, TrainJob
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


def write_rows(path, sizes, prompts=None):
    """Each row has that many sequences: answers to one prompt, whose length may be given.

    The first answers have four tokens of their own, and so on, which leaves something to learn.
    """
    chance, records = np.random.RandomState(len(sizes)), []
    for row, size in enumerate(sizes):
        prompt = chance.randint(3, 300, prompts[row] if prompts else chance.randint(9, 20))
        for place, length in enumerate(chance.randint(1, 15, size)):
            ids = np.r_[prompt, 4 * place + chance.randint(3, 7, length)]
            labelled = (np.arange(len(ids)) >= len(prompt)).astype(np.uint8)
            records.append(
                {"row": row, "file": 0, "line": row, "input_ids": ids, "labelled": labelled}
                | {"scored_length": len(ids), "labelled_count": length}
            )
    with pa.ipc.new_file(str(path), SCHEMA) as file:
        file.write_table(pa.Table.from_pylist(records, SCHEMA))
    return path


def train_job(model, folder, lora, dtype="float32", **changes):
    """Six steps of 4 on 9 rows of two sequences, so steps 3 and 6 hold one row."""
    folder.mkdir(exist_ok=True)
    settings = {
        "engine": EngineSpec(),
        "optimizer": OptimizerSpec(1e-3, eps=1e-5),
        "seed": 1,
        "train_tokens": write_rows(folder / "train.arrow", [2] * 9),
        "validation_tokens": write_rows(folder / "validation.arrow", [2] * 3),
        "steps": 6,
        "global_batch": 4,
        "eval_every": 3,
    }
    return TrainJob(ModelSpec(model, dtype=dtype), lora=lora, staging=folder, **settings | changes)


def curves_of(job, worker, _ranks, watch=lambda _event: None):
    events = []
    worker.run(job, lambda event: (events.append(event), watch(event)))
    return curves_in(events)


def curves_in(events):
    """Of every metric but times and memory."""
    curves = {}
    for line in (event.metrics for event in events if isinstance(event, Measured)):
        for name, value in line.items():
            if not name.endswith(("_seconds", "_gib")):
                curves.setdefault(name, []).append(value)
    return curves


def assert_curves_agree(found, expected, tolerance=1e-4):
    # Curves that stand still would agree whatever the optimizer did.
    assert abs(expected["val_loss"][-1] - expected["val_loss"][0]) > 10 * tolerance
    for name, curve in expected.items():
        assert found[name] == pytest.approx(curve, abs=tolerance, rel=tolerance), name


def loaded(folder, spec, dtype, ranks, *, full):
    engine = create_engine(spec, ranks, dtype, full=full)
    engine.load(ModelSpec(folder), ())
    return engine


@contextmanager
def training(engine, lora, spec=OPTIMIZER):
    """Gives the optimizer, and the trained parameters by name. Rows are padded."""
    with ExitStack() as cleanup:
        if lora is None:
            engine.model.requires_grad_(True)
        else:
            adapter = Adapter(engine.model, lora, 0, engine.ranks.device, engine.read)
            cleanup.callback(adapter.remove)
        trained = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
        optimizer = engine.optimizer(list(trained.values()), spec)
        cleanup.callback(optimizer.close)
        cleanup.enter_context(scoring(engine.model, StepMode(False, True), engine.dtype))
        engine.model.train()
        yield optimizer, trained


def summed_loss(scores):
    return -scores.log_probs.sum()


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
