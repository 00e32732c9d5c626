"""Training goes by the data-parallel axis, and not by the world."""

from dataclasses import replace
from functools import partial

import pytest
from torch.distributed.device_mesh import init_device_mesh

from tests.support.engines import assert_curves_agree, curves_of, train_job
from tests.support.gloo import run_on
from trainers.job import EngineSpec, LoraSpec
from trainers.worker import Worker


def curves_beside_a_twin(job, _worker, ranks):
    """Neighbouring ranks repeat each other's work, so whatever counts the world counts it twice."""
    mesh = init_device_mesh(ranks.device.type, (2, 2), mesh_dim_names=("dp", "twin"))
    ranks = ranks.with_axes(dp=mesh.get_group("dp"), twin=mesh.get_group("twin"))
    return curves_of(job, Worker(ranks), ranks)


@pytest.mark.parametrize(
    ("engine", "lora"),
    [
        (EngineSpec("ddp"), LoraSpec(4, 8, ("v_proj", "down_proj"))),
        (EngineSpec("fsdp"), LoraSpec(4, 8, ("v_proj", "down_proj"))),
        (EngineSpec("fsdp", hybrid=True), None),
    ],
    ids=["ddp", "fsdp", "hybrid"],
)
def test_a_second_axis_leaves_the_curve_unchanged(tiny_model, tmp_path, engine, lora):
    job = train_job(tiny_model(), tmp_path, lora)
    found = run_on(4, partial(curves_beside_a_twin, replace(job, engine=engine)), local_size=2)
    alone = run_on(1, partial(curves_of, train_job(tiny_model(), tmp_path / "alone", lora)))
    del alone["computed_tokens"]
    assert_curves_agree(found, alone)
