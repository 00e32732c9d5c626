"""What a rank holds under ZeRO-3 and FSDP2, and what is said when it is too much."""

import gc
import re
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

from orchestrator import RunFailed
from tests.support.gloo import run_on
from tests.support.tiny import make_model
from trainers.job import EngineSpec, LoraSpec, ModelSpec, OptimizerSpec


def _held_bytes():
    """In every live tensor's storage, graphs' saved tensors aside."""
    storages = {}
    for thing in gc.get_objects():
        if type(thing) in (torch.Tensor, torch.nn.Parameter) and thing.device.type == "cpu":
            storages[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
    return sum(storages.values())


def _peak_while_loading(folder, spec, worker, ranks):
    from trainers.engines.factory import create_engine
    from trainers.modeling.adapter import Adapter

    worker._base = worker._loaded = None
    gc.collect()
    gc.freeze()  # Hides the libraries' objects, of which there are millions.
    readings = []
    engine = create_engine(spec, ranks, torch.float32, full=False)
    with ExitStack() as stack:

        def read(_module, _name, parameter):
            if not parameter.is_meta and parameter.ndim == 3:
                readings.append(_held_bytes())

        stack.enter_context(
            torch.nn.modules.module.register_module_parameter_registration_hook(read)
        )
        # Another dtype than the file's, so that no tensor is merely a mapped file.
        engine.load(ModelSpec(folder), ())
        adapter = Adapter(
            engine.model,
            LoraSpec(1, 1, ("q_proj",), ("gate_up_proj",)),
            0,
            ranks.device,
            engine.read,
        )
        optimizer = engine.optimizer(list(adapter.parameters.values()), OptimizerSpec(1e-3))
        readings.append(_held_bytes())
        optimizer.close()
    return len(readings), max(ranks.gather(max(readings)))


@pytest.mark.parametrize(
    ("spec", "sharded"),
    [(EngineSpec("fsdp"), True), (EngineSpec("deepspeed", 3), True), (EngineSpec("ddp"), False)],
    ids=["fsdp", "zero3", "ddp"],
)
def test_no_sharded_rank_holds_the_whole_model(tmp_path, spec, sharded):
    sizes = {"num_hidden_layers": 12, "moe_intermediate_size": 512, "dtype": "bfloat16"}
    folder = make_model(tmp_path, "qwen3_moe", **sizes)
    model_bytes = 2 * (folder / "model.safetensors").stat().st_size
    readings, peak = run_on(3, partial(_peak_while_loading, folder, spec))
    assert readings > 24
    assert (peak < 0.6 * model_bytes) == sharded


def _run_short_of_memory(job, worker, _ranks):
    with mock.patch("trainers.loop.Loop._step", lambda *_: torch.empty(2**60, dtype=torch.uint8)):
        return worker.run(job, lambda _event: None)


def test_out_of_memory_gives_numbers_and_remedies_in_order(make_config, train_on_gloo, monkeypatch):
    monkeypatch.setattr(
        "tests.support.gloo.GlooPool.run",
        lambda _, job, *__: run_on(1, partial(_run_short_of_memory, job)),
    )
    with pytest.raises(RunFailed) as failure:
        train_on_gloo(make_config("train.micro_batch=2", "train.recompute=false"))
    order = "max_length.*micro_batch=1.*recompute=true.*quantize=nf4.*engine=fsdp"
    assert re.search(
        rf"while training: the peak was [\d.]+ GiB of [\d.]+ GiB.*{order}", str(failure.value), re.S
    )
