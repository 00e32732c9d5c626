"""Runs on NCCL and CUDA's kernels, against the plain float32 loop on CPU."""

import pytest
import torch

from orchestrator import RunFailed
from tests.support import plain
from tests.support.gloo import end_groups, run_on
from tests.support.runs import assert_same_curves
from tests.support.tiny import ARCHITECTURES, uneven_rows, write_jsonl

WORKERS = f"parallel.workers={max(1, min(2, torch.cuda.device_count()))}"
ENGINES = {
    "ddp": [],
    "zero1": ["parallel.engine=deepspeed", "parallel.zero=1"],
    "zero2": ["parallel.engine=deepspeed", "parallel.zero=2"],
    "zero3": ["parallel.engine=deepspeed", "parallel.zero=3"],
    "zero3-offloaded": [
        "parallel.engine=deepspeed",
        "parallel.zero=3",
        "parallel.offload_optimizer=cpu",
        "parallel.offload_parameters=cpu",
    ],
    "fsdp": ["parallel.engine=fsdp"],
}
METHODS = {"lora": [], "qlora": ["model.quantize=nf4"], "full": ["lora=null", "train.eps=1e-6"]}
TARGETS = {
    "qwen3": {"target_modules": "all-linear"},
    "qwen3_moe": {
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "target_parameters": ["gate_up_proj", "down_proj"],
    },
}
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03, "float16": 0.03}
SYSTEM = {"role": "system", "content": "the disk is full and the node is lost " * 4}
_expected = {}


@pytest.fixture
def make_config(make_config, tmp_path):
    """Every row opens with the same system prompt."""
    rows = [{"messages": [SYSTEM, *row["messages"]]} for row in uneven_rows(16, 17)]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    return lambda *overrides, **kind: make_config(f"data.train={file}", WORKERS, *overrides, **kind)


@pytest.mark.parametrize(
    ("kind", "engine", "method", "dtype"),
    [
        (kind, engine, method, dtype)
        for kind in TARGETS
        for engine in ENGINES
        for method in METHODS
        for dtype in TOLERANCES
        if not (method == "qlora" and engine.startswith("zero3"))
        and (kind == "qwen3" or (engine in ("ddp", "zero3", "fsdp") and method != "qlora"))
    ],
)
def test_a_resumed_run_follows_the_plain_loop(
    make_config, train_on_gloo, kind, engine, method, dtype
):
    config = make_config(*ENGINES[engine], *METHODS[method], f"model.dtype={dtype}", kind=kind)
    train_on_gloo(config, pause_at=2)
    run = train_on_gloo(config)
    assert run.record["setup"]["dtype"] == dtype
    assert sum(run.curve("computed_tokens")) < 0.9 * sum(run.curve("tokens"))
    if dtype != "float32":
        assert not any("one by one" in warning for warning in run.record["warnings"])
    if (kind, method) not in _expected:
        lora = None if method == "full" else TARGETS[kind]
        _expected[kind, method] = plain.train(config, lora, frozen=("mlp.gate.weight",))
    assert_same_curves(run.curves, _expected[kind, method], TOLERANCES[dtype])


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_learns_in_bfloat16_and_loads_in_stock_peft(
    make_config, train_on_gloo, kind
):
    run = train_on_gloo(make_config("train.recompute=true", kind=kind))
    assert (run.record["setup"]["dtype"], run.record["best"]["step"]) == ("bfloat16", 6)
    assert plain.delivered_val_loss(run) == pytest.approx(run.record["best"]["val_loss"], abs=0.03)


@pytest.mark.parametrize("engine", ["ddp", "zero3", "zero3-offloaded", "fsdp"])
def test_blind_answers_equal_stock_greedy_decoding(make_config, train_on_gloo, data_files, engine):
    test = [f"data.test={data_files['test']}", "blind_test.batch=2", "blind_test.max_new_tokens=6"]
    overrides = [*ENGINES[engine], *test, "model.dtype=float32", "train.lr=2e-2"]
    plain.assert_stock_answers(train_on_gloo(make_config(*overrides, kind="qwen3_moe")))


def test_running_out_of_memory_is_explained(make_config, train_on_gloo):
    config = make_config()
    end_groups()
    run_on(config.parallel.workers, _allow_no_memory)
    with pytest.raises(RunFailed, match=r"(?s)Out of memory on cuda.*train\.micro_batch=1"):
        train_on_gloo(config)


def _allow_no_memory(_worker, _ranks):
    torch.cuda.set_per_process_memory_fraction(1e-6)
