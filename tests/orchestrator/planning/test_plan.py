import json

import pytest

from orchestrator import InputError, load_config, plan
from orchestrator.planning.megatron import rules, software
from tests.support.cli import raysft, write_config

PUBLISHED = {"train": {"micro_batch": 1, "recompute": True, "global_batch": 16}}
V4 = ["lora.rank=16", "data.max_length=512", "parallel.engine=megatron"]


@pytest.fixture
def published(shared_data):
    def config(model, *overrides):
        folder = shared_data / "model_configs" / model
        return load_config(
            {"model": {"path": folder}, "data": {"train": "absent.jsonl"}, **PUBLISHED}, overrides
        )

    return config


@pytest.mark.parametrize(
    ("model", "overrides", "gib"),
    [
        ("qwen3-4b", ["data.max_length=512"], 8.1),
        ("deepseek-v4-flash", [*V4, "parallel.ep=8"], 85.74),
        (
            "deepseek-v4-flash",
            [*V4, "parallel.ep=8", "parallel.pp=2", "parallel.layout=Et*22|t*21L"],
            43.69,
        ),
    ],
)
def test_published_memory_within_a_tenth(published, model, overrides, gib):
    assert plan(published(model, *overrides))["memory_gib"] == pytest.approx(gib, rel=0.1)


@pytest.mark.parametrize(
    ("model", "overrides", "gpu", "fits"),
    [
        ("qwen3-30b-a3b", [], 44.4, False),
        ("qwen3-30b-a3b", ["model.quantize=nf4", "model.quantize_experts=false"], 44.4, False),
        ("qwen3-30b-a3b", ["model.quantize=nf4"], 24, True),
        ("llama-70b", ["parallel.workers=8"], 64, False),
        ("llama-70b", ["parallel.workers=8", "model.quantize=nf4"], 64, True),
        ("llama-70b", ["parallel={engine: deepspeed, zero: 3, workers: 16}"], 64, True),
        ("llama-70b", ["parallel={engine: fsdp, workers: 16}", "model.quantize=nf4"], 64, True),
        ("deepseek-v4-flash", [*V4, "parallel.ep=8"], 95, True),
        ("deepseek-v4-flash", [*V4, "parallel.ep=8"], 80, False),
    ],
)
def test_published_verdicts(published, model, overrides, gpu, fits):
    planned = plan(published(model, *overrides), gpu_memory=gpu)
    assert planned["fits"] is fits
    assert bool(planned["proposals"]) is not fits
    for proposal in planned["proposals"]:
        again = load_config(published(model, *overrides), {"parallel": proposal["parallel"]})
        assert plan(again, gpu_memory=gpu)["memory_gib"] == proposal["memory_gib"] < gpu
        break


@pytest.mark.parametrize(
    ("layout", "data_parallel", "crossing", "rdma"),
    [
        ("ep: 8", (8, 1), [], False),
        ("ep: 8, pp: 2", (8, 1), ["pp"], False),
        ("ep: 16", (16, 1), ["ep", "dp"], True),
    ],
)
def test_published_rdma_verdicts(published, layout, data_parallel, crossing, rdma):
    planned = plan(published("deepseek-v4-flash", *V4, f"parallel={{engine: megatron, {layout}}}"))
    assert (planned["dense_dp"], planned["expert_dp"]) == data_parallel
    assert (planned["cross_node"], planned["rdma_matters"]) == (crossing, rdma)
    assert any("`dev` branch" in warning for warning in planned["warnings"])


def test_deepseek_v4_refuses_tensor_parallelism(published):
    with pytest.raises(InputError, match=r"parallel\.tp=1"):
        plan(published("deepseek-v4-flash", *V4, "parallel.tp=2", "parallel.ep=8"))


def test_auto_takes_the_fewest_gpus_that_fit(published):
    def chosen(model):
        planned = plan(published(model, "parallel=auto"), gpu_memory=80)
        return planned["engine"], planned["world_size"], planned["fits"]

    assert chosen("qwen3-4b") == ("ddp", 1, True)
    assert chosen("llama-70b") == ("fsdp", 4, True)


def test_free_memory_goes_to_speed(published):
    def chosen(gpu):
        config = published(
            "qwen3-4b", "train.micro_batch=auto", "train.recompute=auto", "data.max_length=1024"
        )
        planned = plan(config, gpu_memory=gpu)
        assert planned["fits"]
        return planned["recompute"], planned["micro_batch"]

    assert chosen(12)[0]
    assert chosen(24)[0] is False
    assert chosen(24)[1] < chosen(140)[1] == 8


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        (
            "qwen3_moe",
            "tp: 4, ep: 4",
            r"4 does not divide the model's 2 \(num_key_value_heads\). Use one of 1, 2",
        ),
        ("qwen3_moe", "ep: 3", "4 experts. Use one of 1, 2, 4"),
        ("qwen3_moe", "pp: 4", "more than the model's 2 layers"),
        ("qwen3_moe", "ep: 2, workers: 3", "Use 2 or 4"),
        ("qwen3_moe", "workers: 3", "global_batch: 4 is not a multiple .* Use 6"),
        ("qwen3_moe", "pp: 2, layout: Ett|tL", r"holds 3 layers .* write Et\|tL"),
        ("qwen3_moe", "pp: 2, layout: Et|tmL", "parallel.mtp is 0"),
        ("qwen3_moe", "pp: 2, mtp: 1, layout: Et|tL", r"parallel.mtp is 1.* Et\|tmL"),
        ("qwen3_moe", "pp: 2, layout: EttL", "1 stages"),
        ("qwen3_moe", "mtp: 1", "weight index holds 0"),
        ("qwen3_moe", "etp: 2", "LoRA cannot split an expert"),
        ("qwen3_moe", "megatron: {lr: 1}", "set train.lr instead"),
        ("qwen3_moe", "megatron: {moe_permute_fuson: true}", "Did you mean moe_permute_fusion"),
        ("llama", "ep: 2", "has no experts"),
        ("granitemoe", "ep: 2", "does not know the architecture granitemoe"),
    ],
)
def test_illegal_layouts_are_refused_with_the_fix(make_config, kind, layout, message):
    with pytest.raises(InputError, match=message):
        plan(make_config(f"parallel={{engine: megatron, {layout}}}", kind=kind))


def test_refusals_that_depend_on_the_installation(make_config, monkeypatch, train_on_gloo):
    config = make_config("parallel={engine: megatron, tp: 2}", kind="qwen3_moe")
    monkeypatch.setattr(rules, "core_version", lambda: (0, 16))
    with pytest.raises(InputError, match="wrongly, with no error"):
        plan(config)
    for module in (rules, software):
        monkeypatch.setattr(module, "core_version", lambda: None)
    lacks_extra, lacks_engine = plan(config)["warnings"]
    assert ("`megatron` extra" in lacks_extra, "Transformer Engine" in lacks_engine) == (True, True)
    with pytest.raises(InputError, match="`megatron` extra"):
        train_on_gloo(config)


def test_the_command(make_config, tmp_path, capsys):
    path = write_config(
        make_config("parallel={engine: megatron, tp: 2, ep: 4}", kind="qwen3_moe"),
        tmp_path / "c.yaml",
    )
    result = raysft(capsys, "plan", path, "--gpu-memory", 1, "--gpus-per-node", 2, "--json")
    planned = json.loads(result.out)
    assert (result.status, planned["fits"], planned["cross_node"]) == (0, False, ["ep", "dp"])
    drawn = raysft(capsys, "plan", path, "--gpu-memory", 80).out
    assert "4 ranks = TP 2 x CP 1 x PP 1 x dense DP 2" in drawn
    assert "Fits" in drawn
    assert raysft(capsys, "plan", path, "--gpus-per-node", 1).status == 2


LAUNCHER = """
head_node_type: head
available_node_types:
  head: {resources: {CPU: 4}}
  gpus: {resources: {GPU: 2, "accelerator_type:L40S": 1}, max_workers: 1}
"""
RAY_JOB = """
kind: Secret
---
kind: RayJob
spec:
  rayClusterSpec:
    headGroupSpec: {template: {spec: {containers: [{name: head}]}}}
    workerGroupSpecs:
      - maxReplicas: 1
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
            containers: [{resources: {limits: {nvidia.com/gpu: "2"}}}]
"""


@pytest.mark.parametrize("text", [LAUNCHER, RAY_JOB], ids=["launcher", "kuberay"])
def test_cluster_files(make_config, tmp_path, text):
    (path := tmp_path / "cluster.yaml").write_text(text)
    planned = plan(make_config("parallel.workers=4"), cluster=path)
    assert (planned["fits"], planned["nodes"], planned["cross_node"]) == (True, 2, ["dp"])
    assert "at most 2 GPUs" in planned["warnings"][0]
