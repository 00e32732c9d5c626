"""Quantized experts on one GPU, and divided experts and rows on two."""

from pathlib import Path

import pytest
import torch

from orchestrator.workflows.export import export_run
from tests.support import plain
from tests.support.runs import assert_same_curves
from tests.trainers.modeling.test_quantized_experts import quantized_files

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v4"])
def test_quantized_files_train_as_their_unpacked_weights(
    make_config, train_on_gloo, tmp_path, kind, dtype
):
    small, wide = (
        train_on_gloo(
            make_config(f"model.path={path}", f"model.dtype={dtype}", f"name={path.name}")
        )
        for path in quantized_files(tmp_path, kind)
    )
    assert_same_curves(small.curves, wide.curves, TOLERANCES[dtype])


def test_nf4_experts_are_merged_as_they_were_trained(make_config, train_on_gloo, tmp_path):
    run = train_on_gloo(make_config("model.quantize=nf4", "model.dtype=float32", kind="qwen3_moe"))
    export_run(run.folder, (), merge=True, to=tmp_path / "merged")
    rows = plain.encoded(tmp_path / "merged", Path(run.record["config"]["data"]["validation"][0]))
    loss = plain.mean_loss(plain.load_base(tmp_path / "merged"), rows).item()
    assert loss == pytest.approx(run.record["best"]["val_loss"], abs=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe"])
def test_divided_experts_and_rows_follow_one_gpu(make_config, train_on_gloo, kind, dtype):
    divided, alone = (
        train_on_gloo(make_config(f"model.dtype={dtype}", key, kind=kind))
        for key in ("parallel={engine: fsdp, ep: 2, cp: 2}", "name=alone")
    )
    assert_same_curves(divided.curves, alone.curves, TOLERANCES[dtype])
