"""A rehearsal's small model and layout."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

from orchestrator import load_config
from orchestrator.models.model import open_model
from orchestrator.planning.layout import Layout
from orchestrator.training.shrinking import small_layout, write_small_model
from tests.support.tiny import make_tokenizer

BASE = {"model": {"path": "org/model"}, "data": {"train": "train.jsonl"}}


@pytest.mark.parametrize(
    ("axes", "world", "workers"),
    [
        ({"tp": 4, "pp": 4, "ep": 8}, 64, 4),
        ({"ep": 8}, 16, 4),
        ({"pp": 2}, 2, 2),
        ({"tp": 8}, 8, 2),
    ],
)
def test_every_axis_is_kept_within_four_ranks(axes, world, workers):
    config = load_config({**BASE, "parallel": {"engine": "megatron", "workers": world, **axes}})
    small, lost = small_layout(config, Layout(world, **axes))
    assert ({axis: small[axis] for axis in axes}, small["workers"], lost) == (
        dict.fromkeys(axes, 2),
        workers,
        [],
    )


@pytest.mark.parametrize(
    "name", ["deepseek-v4-flash", "llama-70b", "qwen3-30b-a3b", "qwen3.6-35b-a3b-text"]
)
def test_published_models_shrink_and_keep_every_kind_of_layer(shared_data, tmp_path, name):
    import torch

    folder = tmp_path / "large"
    make_tokenizer().save_pretrained(folder)
    shutil.copyfile(shared_data / "model_configs" / name / "config.json", folder / "config.json")
    model = open_model(load_config(BASE, {"model.path": folder}))
    assert write_small_model(model, tmp_path / "small", 2) <= 4
    small = AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    assert type(small) is type(model.skeleton)
    assert small.num_parameters() < 50e6
    for key in ("layer_types", "mlp_layer_types"):
        assert set(getattr(small.config, key, None) or ()) == set(model.settings.get(key, ()))
    assert small(torch.arange(20)[None]).logits.isfinite().all()
