"""Stock PEFT's adapters, merged into each layout of files, against the same in stock PEFT."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers.core_model_loading import Chunk, Interleave, Transpose, WeightConverter

from tests.support.shipping import TOKENS, distance, logits, stock_model
from trainers.events import WorkerError
from trainers.merging.changes import adapter_changes, weight_reader
from trainers.merging.merge import Merge
from trainers.modeling.adapter import WEIGHTS_FILE
from trainers.modeling.loading import skeleton
from trainers.storage.model_files import SINGLE_FILE
from trainers.storage.stored_tensors import StoredTensors

EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


@torch.no_grad()
def save_adapter(base, home, **targets):
    """Gives its logits. Every tensor is noisy, so none may go missing unnoticed."""
    torch.manual_seed(0)
    model = stock_model(base)
    before = model(TOKENS).logits
    model = get_peft_model(model, LoraConfig(r=4, **targets)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(home / "adapter", save_embedding_layers=False)
    expected = model(TOKENS).logits
    assert distance(expected, before) > 0.05
    return expected


def merged(base, home):
    model, trained = skeleton(base, False), StoredTensors([home / "adapter" / WEIGHTS_FILE])
    stored = StoredTensors([base / SINGLE_FILE])
    changes = adapter_changes(model, home / "adapter", trained, weight_reader(model, stored))
    merge = Merge(model, stored, trained, changes, torch.float32, keep_ties=False, quantized={})
    list(merge.write(home))
    untied = {"tie_word_embeddings": False} if merge.untied else {}
    settings = json.loads((base / "config.json").read_text())
    (home / "config.json").write_text(json.dumps(settings | untied))
    return home


def layout(folder):
    return {name: tensor.shape for name, tensor in load_file(folder / SINGLE_FILE).items()}


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        # Transposed layers, and ties that stay.
        ("gpt2", {"target_modules": ["c_attn", "c_fc", "c_proj"], "fan_in_fan_out": True}),
        ("granitemoe", EXPERTS),  # Fused on disk, under other names.
        ("gpt_oss", EXPERTS),  # Fused and transposed.
    ],
)
def test_merged_files_give_the_same_logits_in_the_bases_layout(tiny_model, tmp_path, kind, targets):
    expected = save_adapter(base := tiny_model(kind), tmp_path, **targets)
    assert distance(logits(merged(base, tmp_path)), expected) < 1e-4
    assert layout(tmp_path) == layout(base)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("saved", ["lm_head", "embed_tokens"])
def test_training_one_of_two_tied_weights_leaves_the_other(tiny_model, tmp_path, saved):
    base = tiny_model("qwen3")
    expected = save_adapter(base, tmp_path, target_modules=["q_proj"], modules_to_save=[saved])
    assert distance(logits(merged(base, tmp_path)), expected) < 1e-4


def test_tensors_that_loading_splits_or_shuffles_get_their_share(tiny_model, monkeypatch, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    expected = save_adapter(base, tmp_path, target_modules=["gate_proj", "up_proj", "down_proj"])
    rules = [
        WeightConverter(
            "mlp.w13.weight",
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            [Interleave(dim=0), Chunk(dim=0)],
        ),
        WeightConverter("mlp.w2.weight", "mlp.down_proj.weight", [Transpose()]),
    ]
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda kind: copy.deepcopy({"llama": rules, "legacy": []}.get(kind)),
    )
    tensors = load_file(base / "model.safetensors")
    for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
        gate, up, down = (tensors.pop(f"{mlp}.{n}_proj.weight") for n in ("gate", "up", "down"))
        tensors[f"{mlp}.w13.weight"] = torch.stack([gate, up], 1).flatten(0, 1)
        tensors[f"{mlp}.w2.weight"] = down.T.contiguous()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    assert distance(logits(merged(base, tmp_path)), expected) < 1e-4
    assert layout(tmp_path) == layout(base)

    del tensors["model.layers.1.mlp.w2.weight"]
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(WorkerError, match=r"layers\.1\.mlp\.down_proj\.weight, have no place"):
        merged(base, tmp_path)


def test_fp4_experts_are_unpacked(tmp_path):
    stored = {
        "w1.weight": torch.tensor([[0x21, 0x7A]], dtype=torch.int8),
        "w1.scale": torch.tensor([[2.0, 0.5]]).to(torch.float8_e8m0fnu),
        "hc_attn_scale": torch.ones(3),
    }
    save_file(stored, tmp_path / "model.safetensors")
    tensors = StoredTensors([tmp_path / "model.safetensors"], {"quant_method": "fp8"})
    assert tensors.shapes == {"w1.weight": (1, 4), "hc_attn_scale": (3,)}
    assert tensors.read("w1.weight").tolist() == [[1.0, 2.0, -0.5, 3.0]]
