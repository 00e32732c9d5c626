"""Trials that share a pass, on CUDA's attention and grouped products."""

import pytest
import torch

from tests.support.engines import SPECS, curves_in
from tests.trainers.sharing.test_shared_pass import DENSE, EXPERTS, alone, together, trials

WORKERS = max(1, min(2, torch.cuda.device_count()))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
@pytest.mark.parametrize(("kind", "lora"), [("qwen3", DENSE), ("qwen3_moe", EXPERTS)])
def test_each_member_follows_its_job_alone(
    tiny_model, tmp_path, kind, lora, engine, dtype, tolerance
):
    jobs = trials(tiny_model(kind), tmp_path, lora, engine=SPECS[engine], dtype=dtype)
    for job, events in zip(jobs, together(WORKERS, jobs)[0], strict=True):
        found, expected = curves_in(events), curves_in(alone(WORKERS, job))
        for name in ("loss", "val_loss"):
            assert found[name] == pytest.approx(expected[name], abs=tolerance)
