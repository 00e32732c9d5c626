"""Bases that a tool has quantized beforehand, against a plain loop on the same weights unpacked."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator import InputError, plan
from orchestrator.models.model import open_model
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.plan import make_plan
from orchestrator.planning.shape import shape_of
from orchestrator.workflows.export import export_run
from tests.support import plain
from tests.support.quantizing import FORMATS, prequantized, saved_in_nf4, set_quantization
from tests.support.runs import assert_same_curves
from tests.support.shipping import TOKENS, distance, logits
from tests.support.tiny import make_model
from tests.trainers.modeling.test_quantized_experts import EVERYWHERE, SPREADS
from trainers.events import WorkerError
from trainers.generation.streaming import Streamer
from trainers.job import ModelSpec
from trainers.modeling.loading import load_model

CPU = torch.device("cpu")
DENSE = {"target_modules": "all-linear"}


def loaded(folder):
    return load_model(ModelSpec(folder), torch.float32, CPU)


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_stays_small_and_gives_its_unpacked_logits(tmp_path, form):
    small, wide = prequantized(tmp_path, "qwen3_moe", form, attention_bias=True)
    model = loaded(small)
    for name, weight in plain.load_base(wide).named_parameters():
        if name.endswith(("proj", "proj.weight")):
            assert model.get_parameter(name).nbytes < 0.4 * weight.nbytes
    with torch.no_grad():
        assert distance(model(TOKENS).logits, logits(wide)) < 1e-5


@pytest.mark.parametrize(
    ("form", "kind", "spread", "more"),
    [
        ("gptq4", "llama", "ddp", {"modules_to_save": ["o_proj"], "target_modules": ["up_proj"]}),
        ("awq", "qwen3_moe", "fsdp", EVERYWHERE),
        ("modelopt-nvfp4", "qwen3_moe", "ep", EVERYWHERE),
        ("compressed-int4", "llama", "zero2", DENSE),
        ("compressed-nvfp4", "qwen3_moe", "zero3", EVERYWHERE),
    ],
)
def test_they_train_answer_and_merge_as_their_unpacked_weights(
    make_config, train_on_gloo, data_files, tmp_path, form, kind, spread, more
):
    small, wide = prequantized(tmp_path, kind, form)
    keys = ["lora.modules_to_save=o_proj", "lora.targets=up_proj"] * ("modules_to_save" in more)
    keys += [f"data.test={data_files['test']}", "blind_test.max_new_tokens=4"]
    run = train_on_gloo(make_config(f"model.path={small}", *keys, *SPREADS[spread]))
    assert_same_curves(run.curves, plain.train(make_config(f"model.path={wide}"), more))
    assert run.record["setup"]["base_parameters"] == plain.load_base(wide).num_parameters()
    run.record["model"]["path"] = run.record["config"]["model"]["path"] = str(wide)
    plain.assert_stock_answers(run)
    export_run(run.folder, ["model.dtype=float32"], merge=True, to=tmp_path / "merged")
    assert distance(logits(tmp_path / "merged"), logits(wide, run.folder / "adapter")) < 1e-4


def test_a_model_that_transformers_saved_in_nf4_trains_as_qlora_does(
    make_config, train_on_gloo, tmp_path
):
    small, source = saved_in_nf4(tmp_path, "llama")
    run = train_on_gloo(make_config(f"model.path={small}"))
    qlora = make_config(f"model.path={source}", "model.quantize=nf4")
    assert_same_curves(run.curves, plain.train(qlora, DENSE))


def test_a_full_fine_tune_trains_every_unpacked_weight(make_config, train_on_gloo, tmp_path):
    small, wide = prequantized(tmp_path, "qwen3_moe", "gptq4")
    keys = ["lora=null", "train.eps=1e-6"]
    run = train_on_gloo(make_config(f"model.path={small}", *keys, *SPREADS["ep"]))
    stock = make_config(f"model.path={wide}", *keys)
    assert_same_curves(run.curves, plain.train(stock, None, frozen=("mlp.gate.weight",)))
    plain.assert_delivers_its_best(run)


def test_a_multimodal_model_whose_settings_stand_apart_answers_on_two_devices(tmp_path):
    small, wide = prequantized(tmp_path, "qwen3_5", "modelopt-fp8")
    set_quantization(small, None)
    (small / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with torch.no_grad():
        assert distance(loaded(small)(TOKENS).logits, logits(wide)) < 1e-5
    answers = []
    for folder, stages in ((wide, [2]), (small, [1, 1])):
        streamer = Streamer(None, ModelSpec(folder), [CPU] * len(stages), stages)
        streamer.answer([5, 6, 7], [1], 4, answers.append, tuned=True)
    assert answers[:4] == answers[4:] and len(answers) == 8


GPTQ = {"quant_method": "gptq", "bits": 4}


@pytest.mark.parametrize(
    ("kind", "stored", "keys", "told"),
    [
        ("llama", {"quant_method": "aqlm"}, [], "its method is aqlm"),
        ("llama", GPTQ | {"bits": 3}, [], "bits is 3"),
        ("llama", GPTQ | {"checkpoint_format": "marlin"}, [], "its format is marlin"),
        ("llama", {"quant_method": "awq", "bits": 4, "version": "GEMV"}, [], "its version is gemv"),
        ("llama", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, [], "W4A8_AWQ"),
        (
            "llama",
            FORMATS["compressed-int4"]()[1] | {"transform_config": {"R1": 1}},
            [],
            "transform",
        ),
        ("llama", GPTQ, ["model.quantize=nf4"], "model.quantize=null"),
        ("llama", GPTQ, ["parallel.engine=megatron"], "parallel.engine=fsdp"),
        ("gpt2", GPTQ, [], "its kind of layers"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_a_worker_starts(
    make_config, train_on_gloo, tmp_path, kind, stored, keys, told
):
    set_quantization(folder := make_model(tmp_path / "model", kind), stored)
    config = make_config(f"model.path={folder}", *keys)
    for command in (plan, lambda given: train_on_gloo(given, new_pool=pytest.fail)):
        with pytest.raises(InputError, match=f"already quantized.*{told}"):
            command(config)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"weight_scale": None}, "is quantized, and .*weight_scale is not beside it"),
        ({"pre_quant_scale": torch.ones(32)}, "cannot apply .*pre_quant_scale"),
    ],
)
def test_a_weight_is_never_read_without_what_scales_it(tmp_path, change, told):
    file = prequantized(tmp_path, "llama", "modelopt-fp8")[0] / "model.safetensors"
    tensors = load_file(file) | {f"model.layers.1.mlp.up_proj.{k}": t for k, t in change.items()}
    save_file({name: t for name, t in tensors.items() if t is not None}, file, {"format": "pt"})
    with pytest.raises(WorkerError, match=told):
        loaded(file.parent)


def test_the_plan_counts_the_bytes_that_are_held(make_config, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    small, wide = prequantized(tmp_path, "llama", "awq", **sizes)
    held = [sum(p.nbytes for p in loaded(folder).parameters()) for folder in (small, wide)]

    for folder, size in zip((small, wide), held, strict=True):
        config = make_config(f"model.path={folder}", "model.dtype=float32")
        shape = shape_of(open_model(config).skeleton, None)
        assert make_plan(config, shape, Hardware(80), 8).memories[0].weights == pytest.approx(
            size, rel=0.02
        )
