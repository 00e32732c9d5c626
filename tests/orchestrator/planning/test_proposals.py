import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, inspect_data, load_config, plan
from orchestrator.models.model import open_model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.advice import proposals
from orchestrator.planning.advice.fitting import best_runnable, refuse_what_cannot_fit
from orchestrator.planning.advice.idle import idle_advice
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.parallel_keys import layout_keys
from orchestrator.planning.plan import make_plan
from orchestrator.planning.shape import shape_of
from tests.support.cli import raysft, write_config

V4, LLAMA, QWEN, MOE = "deepseek-v4-flash", "llama-70b", "qwen3-4b", "qwen3-30b-a3b"


@pytest.fixture(scope="module")
def job(shared_data):
    def config(model, *overrides):
        data = {"train": "absent.jsonl", "max_length": 2048}
        path = shared_data / "model_configs" / model
        return load_config({"model": {"path": path}, "data": data}, overrides)

    return config


@pytest.fixture(scope="module")
def shape(job):
    @cache
    def of(model):
        opened = open_model(job(model))
        return shape_of(opened.skeleton, lora_spec(job(model), opened))

    return of


@pytest.fixture
def with_megatron(monkeypatch):
    """As on the cluster's image, which has Transformer Engine."""
    lacking = proposals.missing_software
    monkeypatch.setattr(proposals, "missing_software", lambda *given, on_gpu: lacking(*given))


def kinds(planned):
    return [(p["remedy"], p["engine"], p["world_size"]) for p in planned["proposals"]]


@pytest.mark.parametrize(
    ("model", "overrides", "gib", "remedies"),
    [
        (LLAMA, [], 80, {"layout", "offload", "qlora"}),
        (QWEN, ["lora=null"], 24, {"layout", "offload", "lora", "qlora"}),
        (QWEN, ["train.micro_batch=8", "train.recompute=false"], 24, {"micro-batch"}),
        (MOE, ["lora.rank=64"], 80, {"layout", "offload", "qlora", "targets"}),
    ],
)
def test_each_proposal_fits_when_it_is_applied(job, model, overrides, gib, remedies):
    config = job(model, *overrides)
    found = plan(config, gpu_memory=gib)["proposals"]
    assert {proposal["remedy"] for proposal in found} == remedies
    for proposal in found:
        applied = [f"parallel={json.dumps(proposal['parallel'])}", *proposal["overrides"]]
        again = plan(config, applied, gpu_memory=gib)
        assert (again["fits"], again["memory_gib"]) == (True, proposal["memory_gib"])
        assert proposal["changes_result"] == (proposal["remedy"] in ("qlora", "lora", "targets"))
    assert found == sorted(found, key=lambda proposal: proposal["changes_result"])


def test_a_near_miss_on_one_card_is_offered_qlora_on_that_card(job):
    config = job(QWEN, "data.max_length=16384")
    needed = plan(config, ["train.recompute=true"])["memory_gib"]
    gib = (needed - 0.2 + 1) / 0.97
    assert ("qlora", "ddp", 1) in kinds(plan(config, gpu_memory=gib))
    chosen = plan(config, ["parallel=auto"], gpu_memory=gib)
    assert chosen["parallel"] == {"engine": "fsdp", "workers": chosen["world_size"]}


def test_plain_engines_come_before_megatron(job, with_megatron):
    assert kinds(plan(job(LLAMA, "parallel.workers=8"), gpu_memory=80)) == [
        ("layout", "fsdp", 8),
        ("layout", "deepspeed", 8),
        ("qlora", "ddp", 8),
    ]


def test_megatron_is_proposed_where_nothing_else_fits_and_only_if_it_can_run(job, request):
    config = job(LLAMA, "train.global_batch=32")
    assert "layout" not in [kind[0] for kind in kinds(plan(config, gpu_memory=22, gpus=8))]
    request.getfixturevalue("with_megatron")
    assert kinds(plan(config, gpu_memory=22, gpus=8))[0] == ("layout", "megatron", 8)


def test_rows_that_are_too_long_for_one_gpu_are_divided(job):
    planned = plan(job(LLAMA, "data.max_length=65536"), gpu_memory=80, gpus=8)
    assert planned["fits"] and planned["engine"] == "fsdp" and planned["parallel"]["cp"] > 1


@pytest.mark.parametrize("gpus", [8, 32])
def test_auto_divides_deepseek_v4s_experts_on_one_node(job, shape, with_megatron, gpus):
    config, cluster = job(V4, "parallel=auto"), Hardware(80, most_workers=gpus)
    chosen = best_runnable(config, shape(V4), cluster, 512)
    assert layout_keys(chosen) == {"engine": "fsdp", "workers": 8, "ep": 8}


def test_auto_takes_no_remedy_and_the_refusals_list_them(job, shape):
    one = Hardware(80, most_workers=1)
    listed = r"(?s)offload_parameters: cpu}\n.*model.quantize=nf4 \(changes the result\)"
    with pytest.raises(InputError, match=listed):
        best_runnable(job(LLAMA, "parallel=auto"), shape(LLAMA), one, 2048)
    with pytest.raises(InputError, match=listed):
        refuse_what_cannot_fit(make_plan(job(LLAMA), shape(LLAMA), one, 2048))


@pytest.mark.parametrize(
    ("model", "overrides", "gpus", "layout"),
    [
        (QWEN, [], 8, {"engine": "ddp", "workers": 8}),
        (QWEN, ["parallel={engine: fsdp, workers: 16}"], 2, {"engine": "ddp", "workers": 2}),
        (LLAMA, [], 8, {"engine": "fsdp", "workers": 8}),
        (LLAMA, ["train.global_batch=64"], 16, {"engine": "fsdp", "hybrid": True, "workers": 16}),
    ],
)
def test_the_best_use_of_n_gpus(job, model, overrides, gpus, layout):
    planned = plan(job(model, *overrides), gpu_memory=80, gpus=gpus)
    assert (planned["parallel"], planned["fits"], planned["idle"]) == (layout, True, None)
    assert max(size for *_, size in kinds(planned)) == gpus


@pytest.mark.parametrize("order", [1, -1])
def test_auto_keeps_the_workers_that_are_given_beside_it(job, order):
    sharded = job(QWEN, "parallel={engine: deepspeed, zero: 3, workers: 2}")
    planned = plan(sharded, ["parallel.workers=8", "parallel=auto"][::order], gpu_memory=80)
    assert planned["parallel"] == {"engine": "ddp", "workers": 8}


def test_too_few_gpus_are_told_how_many_it_takes(job):
    planned = plan(job(LLAMA), gpu_memory=40, gpus=2)
    assert planned["fits"] is False
    assert kinds(planned) == [("offload", "deepspeed", 2), ("qlora", "fsdp", 2)]
    assert "it needs 8 GPUs" in planned["advice"][-1]


def test_gpus_that_would_have_no_row_are_named(job):
    planned = plan(job(QWEN), gpu_memory=80, gpus=16)
    assert planned["world_size"] == 8
    assert planned["warnings"] == [
        "A step of 8 rows leaves 8 of 16 GPUs idle. train.global_batch=16 would give each a row."
    ]


@given(st.integers(1, 40), st.integers(1, 12), st.sampled_from([1, 2, 4]))
def test_the_advised_batch_leaves_nothing_idle(job, shape, rows, replicas, stages):
    def planned(batch):
        train = config.train.model_copy(update={"global_batch": batch})
        return make_plan(config.model_copy(update={"train": train}), shape(QWEN), Hardware(80), 512)

    pipeline = ["parallel.engine=megatron", f"parallel.pp={stages}"] * (stages > 1)
    config = job(QWEN, f"parallel.workers={replicas * stages}", *pipeline)
    first = planned(rows * replicas if pipeline else rows)
    if advice := idle_advice(first):
        better = int(advice.partition("train.global_batch=")[2].split()[0])
        assert idle_advice(planned(better)) is None
    else:
        assert first.work.config.train.global_batch >= replicas
        assert first.traffic.bubble <= 0.2


def test_train_warns_of_idle_gpus(job, shape, terminal):
    hardware = Hardware(80)
    work = job(QWEN, "parallel.workers=16"), shape(QWEN)
    refuse_what_cannot_fit(make_plan(*work, replace(hardware, on_gpu=False), 512))
    assert terminal.warnings == []
    refuse_what_cannot_fit(make_plan(*work, hardware, 512))
    assert "8 of 16 GPUs idle" in terminal.warnings[0]


def test_the_speed_is_that_of_the_cards_products(job):
    """LoRA takes four operations for each weight and token, and 35% of an H100 is 346 TFLOP/s."""
    planned = plan(job(QWEN, "data.max_length=512", "train.global_batch=64"), gpu_memory=80, gpus=4)
    bound = 4 * 346e12 / (4 * 4.02e9)
    assert 0.75 * bound < planned["estimated_tokens_per_second"] < bound


def test_a_small_models_step_is_that_of_its_launches(make_config, tiny_model):
    """docs/benchmarks.md has 0.18 to 0.20 s for 30 layers on an H200."""
    config = make_config(f"model.path={tiny_model(num_hidden_layers=30)}", "train.steps=3600")
    assert plan(config, gpu_memory=140)["estimated_hours"] == pytest.approx(0.19, rel=0.1)


def test_the_hours_are_for_the_real_rows(make_config, tmp_path, capsys):
    config = make_config("train.epochs=2000", "data.max_length=512")
    counts = inspect_data(config)["train"]
    path = write_config(config, tmp_path / "job.yaml")
    options = ["plan", path, "--gpus", 2, "--gpu-memory", 24]
    planned = json.loads(raysft(capsys, *options, "--json").out)
    mean = -(-counts["tokens"] // 17)
    basis = {"card": "L4", "steps": 10_000, "row_tokens": mean, "measured": True}
    assert planned["estimated_for"] == basis
    seconds = 10_000 * 4 * mean / planned["estimated_tokens_per_second"]
    assert planned["estimated_hours"] == pytest.approx(seconds / 3600, rel=0.01)
    assert planned["estimated_gpu_hours"] == pytest.approx(2 * seconds / 3600, rel=0.01)
    assert "rough estimates for 10,000 steps" in raysft(capsys, *options).out
    for wrong in (["--gpus", 2], ["--gpus", 0, "--gpu-memory", 24]):
        assert raysft(capsys, "plan", path, *wrong).status == 2
