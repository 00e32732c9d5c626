"""Experts that stay in NF4, FP8 or FP4, against a plain loop on the same weights unpacked."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from orchestrator import RunFailed
from orchestrator.workflows.export import export_run
from tests.support import plain
from tests.support.runs import assert_same_curves
from tests.support.shipping import TOKENS, distance, logits
from tests.support.tiny import make_model
from trainers.events import WorkerError
from trainers.generation.streaming import Streamer
from trainers.job import ModelSpec
from trainers.kernels import packing
from trainers.modeling.loading import load_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
EVERYWHERE = {"target_modules": ATTENTION, "target_parameters": EXPERTS}
SPREADS = {
    "ddp": ["parallel.workers=2", "train.recompute=true"],
    "zero2": ["parallel={engine: deepspeed, zero: 2, workers: 2}"],
    "zero3": ["parallel={engine: deepspeed, zero: 3, workers: 2}"],
    "fsdp": ["parallel={engine: fsdp, workers: 3}", "train.recompute=false"],
    "ep": ["parallel={engine: fsdp, ep: 2}"],
}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CPU = torch.device("cpu")


def in_fp8(weight):
    blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    rounded = (blocks / scales).to(torch.float8_e4m3fn)
    return rounded.view_as(weight), scales[:, 0, :, 0].clone(), rounded.float() * scales


def in_fp4(weight, block=8):
    """As DeepSeek V4's experts are published: a power of two scales each block of a row."""
    blocks = weight.unflatten(1, (-1, block))
    scales = (blocks.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((blocks / scales)[..., None] - FP4).abs().argmin(-1)
    low, high = codes.flatten(1).unflatten(1, (-1, 2)).unbind(2)
    packed = (low + 16 * high).to(torch.uint8).view(torch.int8)
    return packed, scales[..., 0].to(torch.float8_e8m0fnu), FP4[codes] * scales


def gpt_oss_files(folder):
    """In MXFP4 as published, and as transformers itself unpacks that."""
    small = make_model(folder / "small", "gpt_oss")
    tensors = load_file(small / "model.safetensors")
    for name in [name for name in tensors if name.endswith(tuple(EXPERTS))]:
        experts, _, rows = (weights := tensors.pop(name)).shape
        packed, scales, _ = in_fp4(weights.mT.flatten(0, 1), 32)
        tensors[f"{name}_blocks"] = packed.view(torch.uint8).view(experts, rows, -1, 16)
        tensors[f"{name}_scales"] = scales.view(torch.uint8).view(experts, rows, -1)
    save_file(tensors, small / "model.safetensors", {"format": "pt"})
    unpacked = {
        name.removesuffix("_blocks"): convert_moe_packed_tensors(
            tensor, tensors[name.replace("_blocks", "_scales")], dtype=torch.float32
        )
        if name.endswith("_blocks")
        else tensor
        for name, tensor in tensors.items()
        if not name.endswith("_scales")
    }
    save_file(
        unpacked,
        (wide := make_model(folder / "wide", "gpt_oss")) / "model.safetensors",
        {"format": "pt"},
    )
    settings = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(
        json.dumps(settings | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return small, wide


def quantized_files(folder, kind):
    """A model in FP8, or V4 with experts in FP4; and the same weights unpacked."""
    if kind == "gpt_oss":
        return gpt_oss_files(folder)
    small, wide = (make_model(folder / name, kind) for name in ("small", "wide"))
    packed, unpacked = (load_file(own / "model.safetensors") for own in (small, wide))
    v4 = kind == "deepseek_v4"
    for name, weight in list(packed.items()):
        if ".experts." in name if v4 else name.endswith("_proj.weight"):
            scale = f"{name.removesuffix('weight')}scale" if v4 else f"{name}_scale_inv"
            packed[name], packed[scale], values = (in_fp4 if v4 else in_fp8)(weight)
            unpacked[name] = values.view_as(weight)
    save_file(packed, small / "model.safetensors", {"format": "pt"})
    save_file(unpacked, wide / "model.safetensors", {"format": "pt"})
    settings = json.loads((small / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (small / "config.json").write_text(
        json.dumps(settings | ({"expert_dtype": "fp4"} if v4 else {}))
    )
    return small, wide


@pytest.mark.parametrize(
    ("kind", "spread"),
    [
        ("qwen3_moe", "ddp"),
        ("qwen3_moe", "zero3"),
        ("qwen3_moe", "fsdp"),
        ("deepseek_v4", "ep"),
        ("gpt_oss", "ep"),
        ("gpt_oss", "zero3"),
    ],
)
def test_quantized_files_train_as_their_unpacked_weights(
    make_config, train_on_gloo, tmp_path, kind, spread
):
    small, wide = quantized_files(tmp_path, kind)
    only = ["lora.targets=experts"] * (kind == "deepseek_v4")
    run = train_on_gloo(make_config(f"model.path={small}", *only, *SPREADS[spread]))
    lora = EVERYWHERE | {"target_modules": []} if only else EVERYWHERE
    assert_same_curves(run.curves, plain.train(make_config(f"model.path={wide}"), lora))
    assert run.record["setup"]["base_parameters"] == plain.load_base(wide).num_parameters()
    export_run(run.folder, ["model.dtype=float32"], merge=True, to=tmp_path / "merged")
    assert distance(logits(tmp_path / "merged"), logits(wide, run.folder / "adapter")) < 1e-4


@pytest.mark.parametrize(
    ("kind", "spread"),
    [("qwen3_moe", "ep"), ("qwen3_moe", "zero2"), ("granitemoe", "fsdp"), ("gpt_oss", "ddp")],
)
def test_nf4_experts_train_as_their_unpacked_weights(
    make_config, train_on_gloo, data_files, kind, spread
):
    test = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=4"]
    config = make_config("model.quantize=nf4", *test, *SPREADS[spread], kind=kind)
    run, base = train_on_gloo(config), plain.load_base(config.model.path)
    assert_same_curves(run.curves, plain.train(config, EVERYWHERE))
    plain.assert_delivers_its_best(run)
    matrices = [w for name, w in base.named_parameters() if name.endswith(("proj", "proj.weight"))]
    assert run.record["setup"]["quantized_parameters"] == sum(map(torch.numel, matrices))
    assert run.record["setup"]["base_parameters"] == base.num_parameters()
    assert not any("NF4" in warning for warning in run.record["warnings"])


@pytest.mark.parametrize(
    ("form", "most"), [("nf4", 0.55), ("qwen3_moe", 1.02), ("deepseek_v4", 0.63)]
)
def test_they_stay_small_and_few_tokens_unpack_only_their_own(tmp_path, monkeypatch, form, most):
    monkeypatch.setattr(packing, "UNPACKED_AT_ONCE", 3 * 32 * 32)
    if form == "nf4":
        folder = make_model(tmp_path, "qwen3_moe")
        spec, reference = ModelSpec(folder, quantize="nf4"), plain.load_base(folder, nf4=True)
    else:
        small, wide = quantized_files(tmp_path, form)
        spec, reference = ModelSpec(small), plain.load_base(wide)
    model = load_model(spec, torch.float32, CPU)
    for name, weight in reference.named_parameters():
        if ".experts." in name:
            assert model.get_parameter(name).nbytes <= most * weight.numel()
    with torch.no_grad():
        for tokens in (torch.tensor([[7]]), torch.arange(3, 40)[None]):
            torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)


@pytest.mark.parametrize("spread", ["zero2", "ep"])
def test_a_full_fine_tune_of_quantized_files_trains_their_experts(
    make_config, train_on_gloo, tmp_path, spread
):
    small, wide = quantized_files(tmp_path, "qwen3_moe")
    keys = ["lora=null", "train.eps=1e-6"]
    run = train_on_gloo(make_config(f"model.path={small}", *keys, *SPREADS[spread]))
    expected = plain.train(
        make_config(f"model.path={wide}", *keys), None, frozen=("mlp.gate.weight",)
    )
    assert_same_curves(run.curves, expected)
    plain.assert_delivers_its_best(run)


def test_a_chat_whose_last_device_has_no_experts_answers_as_on_one(tmp_path):
    spec = ModelSpec(make_model(tmp_path, "qwen3_moe", mlp_only_layers=[1]), quantize="nf4")
    answers = []
    for stages in ([2], [1, 1]):
        streamer = Streamer(None, spec, [CPU] * len(stages), stages)
        streamer.answer([5, 6, 7], [1], 4, answers.append, tuned=True)
    assert answers[:4] == answers[4:] and len(answers) == 8


def test_experts_that_a_models_own_code_runs_are_left_unpacked(tmp_path):
    code = (
        "from transformers import Qwen3MoeForCausalLM\n"
        "class Own(Qwen3MoeForCausalLM):\n"
        "    def set_experts_implementation(self, _choice): ...\n"
    )
    folder = make_model(tmp_path, "qwen3_moe", auto_map={"AutoModelForCausalLM": "own.Own"})
    expected = plain.load_base(make_model(tmp_path / "stock", "qwen3_moe"), nf4=True, experts=False)
    (folder / "own.py").write_text(code)
    model = load_model(
        ModelSpec(folder, quantize="nf4", trust_remote_code=True), torch.float32, CPU
    )
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)


def test_only_the_experts_need_scales_that_raysft_knows(tmp_path):
    small, _ = quantized_files(tmp_path, "qwen3_moe")
    tensors, name = load_file(file := small / "model.safetensors"), "model.embed_tokens.weight"
    tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, file, {"format": "pt"})
    experts = load_model(ModelSpec(small), torch.float32, CPU).model.layers[0].mlp.experts
    assert experts.down_proj.dtype == torch.uint8
    del tensors["model.layers.0.mlp.experts.1.down_proj.weight_scale_inv"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(WorkerError, match=r"is quantized, and .* is not beside it"):
        load_model(ModelSpec(small), torch.float32, CPU)


def test_a_run_that_began_with_its_experts_in_16_bits_keeps_them(make_config, train_on_gloo):
    """As the first release's did, whose configs have no such key."""
    begun = make_config("model.quantize=nf4", "model.quantize_experts=false", kind="qwen3_moe")
    paused = train_on_gloo(begun, pause_at=3)
    del paused.record["config"]["model"]["quantize_experts"]
    (paused.folder / "record.json").write_text(json.dumps(paused.record))
    run = train_on_gloo(make_config("model.quantize=nf4", kind="qwen3_moe"))
    assert_same_curves(run.curves, plain.train(begun, EVERYWHERE))
    assert any("NF4 has left the fused experts" in warning for warning in run.record["warnings"])


def test_files_that_lack_an_expert_are_refused(make_config, train_on_gloo, tmp_path):
    file = make_model(tmp_path / "model", "qwen3_moe") / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(RunFailed, match=r"lacks some of the experts of model\.layers\.1\."):
        train_on_gloo(make_config(f"model.path={file.parent}", "model.quantize=nf4"))
