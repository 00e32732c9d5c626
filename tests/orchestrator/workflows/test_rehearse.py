import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from orchestrator import load_config
from orchestrator.models.model import open_model
from orchestrator.planning.layout import Layout
from orchestrator.training.shrinking import small_layout, write_small_model
from orchestrator.workflows.rehearse import rehearse
from tests.support.cli import raysft, write_config
from tests.support.gloo import GlooPool
from tests.support.tiny import chat, make_tokenizer

BASE = {"model": {"path": "org/model"}, "data": {"train": "train.jsonl"}}


def test_a_wide_layout_is_rehearsed_without_weights(make_config, tiny_model, tmp_path, capsys):
    pytest.importorskip("swift")
    large = tiny_model("qwen3_moe", num_hidden_layers=6, num_experts=16)
    folder = shutil.copytree(
        large, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = make_config(
        f"model.path={folder}", "parallel={engine: megatron, ep: 16}", "train.global_batch=16"
    )
    result = raysft(capsys, "train", write_config(config, tmp_path / "c.yaml"), "--rehearse")
    assert result.status == 0, result.err
    assert "{engine: megatron, workers: 2, ep: 2}" in result.out
    proved, unproved = result.out.split("Not proved:")
    assert "resuming at step 2" in proved
    assert "NCCL" in unproved
    assert not config.output.exists()


def test_a_rehearsal_scores_unseen_rows_of_any_encoding_and_need_not_learn(make_config, tmp_path):
    rows = [json.dumps(chat(f"pod {number}", "red")) for number in range(14)]
    (train := tmp_path / "a.jsonl").write_text("\n".join(rows[:12]), "utf-16-be")
    (test := tmp_path / "b.jsonl").write_text("\n".join(rows[8:]), "utf-16-be")
    (scorer := tmp_path / "scorer.py").write_text(
        f"def f(answer, row): print(row['messages'][0]['content'], file=open('{tmp_path}/log', 'a'))"
    )
    data = f"data={{train: {train}, validation: null, test: {test}, encoding: utf-16-be}}"
    found = rehearse(make_config(data, f"blind_test.scorer={scorer}:f", "train.lr=1e-30"), GlooPool)
    assert any("4 of 6 rows have a prompt" in warning for warning in found["warnings"])
    assert set((tmp_path / "log").read_text().splitlines()) == {"pod 12", "pod 13"}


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
