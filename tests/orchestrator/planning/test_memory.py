"""The plan's memory against a trace of the real job, and the trace against what is known."""

import json
import runpy
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.published_memory import RUNS, planned
from benchmarks.trace.tensors import FakeTensors
from benchmarks.trace.values import probed_mode
from orchestrator.planning.shape import shape_of
from tests.support.gloo import CONTEXT
from trainers.distributed.ranks import Ranks
from trainers.modeling.probe import choose_mode

ROOT = Path(__file__).parents[3]
GIB = 2**30
# Sizes cost a trace nothing, and layers do. None is a published model's.
SIZES = {
    "num_hidden_layers": 2,
    "vocab_size": 20000,
    "hidden_size": 3072,
    "intermediate_size": 7168,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 2**20,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 1024}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 48}
FAMILIES = {
    "llama": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "gpt_oss": {"num_local_experts": 8},
    "granitemoehybrid": {"layer_types": HYBRID["layer_types"], "num_local_experts": 0},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 256,
        "n_routed_experts": 16,
        "hc_sinkhorn_iters": 2,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
}
ZERO = {"engine": "deepspeed", "workers": 4}
RECOMPUTE = {"train": {"recompute": True, "micro_batch": 2, "global_batch": 2}}
CASES = {
    "ddp": ("llama", {"parallel": {"workers": 2}}),
    "fsdp-nf4": ("llama", {"parallel": {"engine": "fsdp", "workers": 4}, "quantize": "nf4"}),
    "fsdp-full": ("llama", {"parallel": {"engine": "fsdp", "workers": 4}, "lora": None}),
    "zero2-full": ("llama", {"parallel": ZERO | {"zero": 2}, "lora": None}),
    "zero3-hybrid-experts": ("qwen3_5_moe_text", {"parallel": ZERO | {"zero": 3}}),
    "delta-rule": ("qwen3_5_text", RECOMPUTE),
    "sinks": ("gpt_oss", {}),
    "mamba": ("granitemoehybrid", {}),
    "compressed": ("deepseek_v4", RECOMPUTE),
    "megatron": ("qwen3_moe", {"parallel": {"engine": "megatron", "ep": 4, "workers": 4}}),
}


def write_recipe(folder, name, kind, settings):
    AutoConfig.for_model(kind, **SIZES | FAMILIES[kind]).save_pretrained(folder / kind)
    settings = dict(settings)
    workers = settings.get("parallel", {}).get("workers", 1)
    recipe = {
        "model": {"path": str(folder / kind), "quantize": settings.pop("quantize", None)},
        "data": {"train": "unread.jsonl", "max_length": 1024},
        "train": {"recompute": False, "micro_batch": 4, "global_batch": 4 * workers},
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe | settings))
    return path


def trace(*arguments):
    """As `python -m benchmarks.trace --json`, in a process that has the libraries imported already."""
    with ProcessPoolExecutor(1, CONTEXT) as process:
        printed = process.submit(_printed_by_trace, ["--json", *map(str, arguments)]).result()
    return [json.loads(line) for line in printed.splitlines()]


def _printed_by_trace(arguments):
    sys.argv[1:] = arguments
    with redirect_stdout(StringIO()) as printed:
        runpy.run_module("benchmarks.trace", run_name="__main__")
    return printed.getvalue()


def misses(lines, tolerance=0.15):
    return [x for x in lines if abs(x["planned_gib"] / x["traced_gib"] - 1) > tolerance]


def test_the_plan_is_near_the_trace_for_each_family_and_engine(tmp_path):
    lines = trace(*(write_recipe(tmp_path, name, *case) for name, case in CASES.items()))
    assert [line["recipe"] for line in lines] == list(CASES)
    assert not misses(lines)


def test_no_more_layers_are_recomputed_than_the_memory_needs(tmp_path):
    AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 8}).save_pretrained(
        tmp_path / "m"
    )
    recipe = {
        "model": {"path": str(tmp_path / "m")},
        "data": {"train": "x.jsonl", "max_length": 16384},
    }
    (file := tmp_path / "long.yaml").write_text(yaml.safe_dump(recipe))
    (some,), (every,) = (
        trace(file, "--gpu-memory", 12, *k) for k in ([], ["train.recompute=true"])
    )
    assert [int(line["setup"].split()[3]) for line in (some, every)] == [2, 8]
    assert not misses([some, every], 0.05)
    assert every["traced_gib"] + 2 < some["traced_gib"] < 0.85 * 12


@pytest.mark.slow
def test_with_the_kernels_of_linear_attention(tmp_path):
    recipe = write_recipe(tmp_path, "hybrid", "qwen3_5_text", {})
    (plain,), (fused,) = trace(recipe), trace(recipe, "--linear-kernels")
    assert not misses([plain, fused])
    assert fused["traced_gib"] < 0.8 * plain["traced_gib"]


@pytest.fixture
def recipe_models(shared_data, tmp_path):
    for folder in (shared_data / "model_configs").iterdir():
        shutil.copytree(folder, tmp_path / folder.name, copy_function=shutil.copyfile)
    # As it is published.
    file, fp8 = tmp_path / "deepseek-v4-flash/config.json", {"quant_method": "fp8"}
    stored = {"quantization_config": fp8, "expert_dtype": "fp4"}
    file.write_text(json.dumps(json.loads(file.read_text()) | stored))
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    llama = AutoConfig.for_model("llama", max_position_embeddings=2**17, **sizes)
    llama.save_pretrained(tmp_path / "llama-3.1-8b-instruct")
    if not (tmp_path / "qwen3.5-4b").exists():
        sizes = {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True}
        AutoConfig.for_model("qwen3_5_text", **sizes).save_pretrained(tmp_path / "qwen3.5-4b")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_at_full_size(recipe, recipe_models):
    arguments = (recipe, "--configs", recipe_models)
    lines = trace(*arguments, "--blind-test")
    if "pp2" not in recipe.name:  # No released Megatron runs it.
        lines += trace(
            *arguments, *["--length", 256, "--length", 2048] * ("128k" not in recipe.name)
        )
    assert not misses(lines)


@pytest.mark.slow
def test_the_trace_is_near_what_an_h200_measured(shared_data, tmp_path):
    recipe = {
        "model": {"path": str(shared_data / "model_configs" / "qwen3-4b")},
        "data": {"train": "unread.jsonl", "max_length": 2048},
        "train": {"recompute": True, "micro_batch": 4, "global_batch": 16},
    }
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert trace(path)[0]["traced_gib"] == pytest.approx(10.7, rel=0.05)


def test_the_published_run_with_linear_attention(shared_data):
    (run,) = (run for run in RUNS if run.model.startswith("qwen3.6"))
    plan = planned(shared_data / "model_configs", run)
    assert plan["memory_gib"] == pytest.approx(run.gib, rel=0.1)


def test_fake_tensors_count_what_autograd_keeps_and_compute_indices():
    with FakeTensors() as fake:
        weight = torch.empty(2**15, 2**15)
        hidden = torch.empty(2**18, 2**15, requires_grad=True)
        # The sigmoid keeps its output; the product, whose weight is frozen, keeps only that weight.
        output = (hidden @ weight).sigmoid()[1:].sum()
        kept, peak = fake.ledger.current, fake.ledger.peak
        del output
        freed = kept - fake.ledger.current
        order = torch.tensor([2, 0, 1]).argsort().tolist()
    assert [round(size / GIB) for size in (kept, peak, freed)] == [4 + 2 * 32, 4 + 3 * 32, 32]
    assert fake.ledger.at_peak()[-1] == (
        f"aten.empty.memory_format float32{[2**15] * 2}",
        1,
        4 * GIB,
    )
    assert order == [1, 2, 0]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5_text", "gpt_oss", "deepseek_v4"])
def test_the_trace_steps_as_the_probe_would(tiny_model, kind):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(kind))
    alone = Ranks(0, 1, 1, torch.device("cpu"))
    mode, _ = choose_mode(model, torch.float32, alone, np.arange(3, 60), 64)
    assert probed_mode(model.config) == mode


def test_kernels_count_where_they_are_installed(tiny_model, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_5_text"))
    (record := tmp_path / "fla_core-0.5.2.dist-info").mkdir()
    (record / "METADATA").write_text("Name: fla-core\nVersion: 0.5.2\n")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        shape = shape_of(model, None)
    assert (shape.fused_delta_rule, shape.fused_convolution) == (True, False)
