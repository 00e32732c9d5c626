"""Merged files, in stock transformers, against the adapter in stock PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from orchestrator import InputError
from orchestrator.workflows.export import export_run
from tests.support.shipping import TOKENS, distance, logits
from tests.support.tiny import make_model
from trainers.generation.stored_adapter import StoredAdapter
from trainers.job import ModelSpec
from trainers.modeling.loading import load_model
from trainers.modeling.quantization import steady_nf4_layers
from trainers.storage.stored_tensors import StoredTensors


def merged(run, *overrides):
    export_run(run.folder, overrides, merge=True, to=run.folder.parent / "out")
    return run.folder.parent / "out"


def layout(folder):
    return {
        name: (file.name, tensor.shape)
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def assert_same_logits(run, folder, base=None):
    base = base or run.record["model"]["path"]
    full = run.record["config"]["lora"] is None
    expected = logits(run.folder / "model") if full else logits(base, run.folder / "adapter")
    assert distance(expected, logits(base)) > 0.05
    assert distance(logits(folder), expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", ["lora.rslora=true", "lora.modules_to_save=norm"]),
        ("qwen2_moe", ["train.router=true"]),  # Each expert apart on disk, and a shared one.
        ("deepseek_v4", ["train.router=true"]),
        ("qwen3_5_moe", []),
        ("qwen3_5_moe", ["lora=null"]),
        ("qwen3", ["lora=null"]),
    ],
)
def test_merged_files_give_the_same_logits_in_the_bases_layout(
    trained, tiny_model, kind, overrides
):
    run = trained(*overrides, kind=kind)
    assert_same_logits(run, folder := merged(run))
    assert layout(folder) == layout(tiny_model(kind))
    before, after = (
        json.loads((f / "config.json").read_text()) for f in (tiny_model(kind), folder)
    )
    assert after == before | {"dtype": "float32"}
    if kind == "qwen3_5_moe":
        assert distance(logits(folder, loader=AutoModelForImageTextToText), logits(folder)) < 1e-4


@pytest.mark.parametrize(("kind", "saved"), [("gpt2", ()), ("qwen3_5_moe", ("o_proj",))])
def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(trained, tiny_model, kind, saved):
    targets = ["lora.targets=q_proj", "lora.modules_to_save=o_proj"] if saved else []
    run = trained("model.quantize=nf4", *targets, kind=kind, noise=0)
    spec = ModelSpec(tiny_model(kind), quantize="nf4")
    base = load_model(spec, torch.float32, cpu := torch.device("cpu"), unquantized=saved)
    StoredAdapter(run.folder / "adapter").attach(base, lambda _: cpu)
    with torch.no_grad():
        tested = base.eval()(TOKENS).logits
    assert distance(logits(spec.folder, run.folder / "adapter"), tested) > 0.05
    assert distance(logits(folder := merged(run)), tested) < 1e-4
    assert layout(folder) == layout(spec.folder)

    export_run(run.folder, ())
    code = (run.folder / "export/README.md").read_text().split("```")[1].removeprefix("python")
    exec(code, names := {"BASE": spec.folder, "FOLDER": run.folder / "export"})
    for layer in names["model"].modules():
        if hasattr(layer, "weight") and type(layer).__module__.startswith("bitsandbytes"):
            steady_nf4_layers(layer, torch.device("cpu"))  # Some CPUs would compute in 16 bits.
    with torch.no_grad():
        assert distance(names["model"].eval()(input_ids=TOKENS).logits, tested) < 1e-4


def test_an_update_that_16_bits_would_round_away_is_kept(trained, tmp_path):
    base = make_model(tmp_path / "base", "llama")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    run = trained(f"model.path={base}", "model.dtype=bfloat16", noise=0)
    expected = logits(base, run.folder / "adapter")
    assert distance(logits(folder := merged(run)), expected) < 1e-4
    assert "Serve these weights in float32" in (folder / "README.md").read_text()
    assert distance(logits(merged(run, "model.dtype=bfloat16")), expected) > 1e-3

    noisy = merged(trained(f"model.path={base}", "model.dtype=bfloat16", "name=far"))
    assert json.loads((noisy / "config.json").read_text())["dtype"] == "bfloat16"


def test_tied_embeddings_that_were_trained_apart_are_untied(trained):
    run = trained("lora.modules_to_save=lm_head,embed_tokens", kind="qwen3")
    assert_same_logits(run, folder := merged(run))
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False


def test_shards_stay_as_they_are_and_only_one_is_open_at_a_time(trained, tmp_path, monkeypatch):
    base = make_model(tmp_path / "base", "qwen3_moe")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    (base / "model.safetensors").unlink()
    model.save_pretrained(base, max_shard_size="8KB")
    run = trained(f"model.path={base}")
    open_at_once, release = [], StoredTensors.release
    monkeypatch.setattr(
        StoredTensors, "release", lambda self: (open_at_once.append(len(self._open)), release(self))
    )
    assert_same_logits(run, folder := merged(run))  # In float32, as the run computed.
    assert layout(folder) == layout(base) and len(list(folder.glob("*.safetensors"))) > 5
    assert max(open_at_once) == 1

    wide = logits(folder)
    merged(run, "model.dtype=bfloat16")
    tensors = [t for file in folder.glob("*.safetensors") for t in load_file(file).values()]
    assert {tensor.dtype for tensor in tensors} == {torch.bfloat16}
    assert 1e-4 < distance(logits(folder), wide) < distance(logits(base), wide) / 2
    assert "Rounding to bfloat16" in (folder / "README.md").read_text()


def test_fp8_files_are_dequantized(trained, tmp_path):
    fp8, wide = (make_model(tmp_path / name, "qwen3_moe") for name in ("fp8", "wide"))
    packed, unpacked = load_file(fp8 / "model.safetensors"), load_file(wide / "model.safetensors")
    for name in [name for name in packed if name.endswith("_proj.weight")]:
        scales = torch.rand(packed[name].shape[0] // 16, packed[name].shape[1] // 16) / 50 + 0.01
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        packed[name], packed[f"{name}_scale_inv"] = (
            (packed[name] / spread).to(torch.float8_e4m3fn),
            scales,
        )
        unpacked[name] = packed[name].float() * spread
    save_file(packed, fp8 / "model.safetensors", {"format": "pt"})
    save_file(unpacked, wide / "model.safetensors", {"format": "pt"})
    settings = json.loads((fp8 / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (fp8 / "config.json").write_text(json.dumps(settings))

    run = trained(f"model.path={fp8}")
    assert_same_logits(run, folder := merged(run, "model.dtype=float32"), base=wide)
    exact = load_file(folder / "model.safetensors")
    exact = {name: tensor.bfloat16() for name, tensor in exact.items()}
    torch.testing.assert_close(load_file(merged(run) / "model.safetensors"), exact, rtol=0, atol=0)
    assert layout(folder) == layout(wide)
    assert "quantization_config" not in (folder / "config.json").read_text()


def test_an_adapter_tensor_is_never_skipped(trained):
    run = trained()
    tensors = load_file(file := run.folder / "adapter" / "adapter_model.safetensors")
    stray = "base_model.model.model.layers.7.mlp.up_proj.lora_A.weight"
    save_file({**tensors, stray: torch.ones(4, 32)}, file)
    with pytest.raises(InputError, match=f"such as {stray}"):
        merged(run)
    assert not (run.folder.parent / "out").exists()
