"""Several adapters, each with its own optimizer and progress, take turns on one base."""

from dataclasses import replace
from functools import partial

import pytest
from safetensors.torch import load_file

from tests.support.engines import SPECS, assert_curves_agree, curves_in, curves_of, train_job
from tests.support.gloo import run_on
from trainers.engines.stepper import EngineStepper
from trainers.job import LoraSpec, OptimizerSpec
from trainers.loop import Loop
from trainers.step_timer import StepTimer

SMALL = LoraSpec(2, 4, ("q_proj", "v_proj"), dropout=0.1)
LARGE = LoraSpec(8, 8, ("q_proj", "o_proj"), ("experts.down_proj",), ("lm_head",))


def open_on(base, job, events):
    return EngineStepper(job, base, events.append, StepTimer(base.engine.ranks.device))


def curves_in_turn(jobs, worker, _ranks):
    base, events = worker.load(jobs[0], lambda _event: None), [[] for _ in jobs]
    steppers = [open_on(base, *pair) for pair in zip(jobs, events, strict=True)]
    going = {
        Loop(job, stepper, told.append): stepper
        for job, stepper, told in zip(jobs, steppers, events, strict=True)
    }
    assert not any(loop.begin() for loop in going)
    while going:
        for loop in list(going):
            if loop.advance(lambda: False):
                going.pop(loop).close()
    return list(map(curves_in, events))


@pytest.mark.parametrize(
    ("engine", "workers", "dtype"),
    [("ddp", 2, "float32"), ("fsdp", 2, "float32"), ("ddp", 1, "float16")],
)
def test_two_adapters_stepped_in_turn_each_keep_the_curve_of_training_alone(
    tiny_model, tmp_path, engine, workers, dtype
):
    """They differ in rank, targets, rate, clipping, rows and length, so one leaves before the other."""
    job = partial(train_job, tiny_model("qwen3_moe"), engine=SPECS[engine], dtype=dtype)
    fast = OptimizerSpec(1e-2, max_grad_norm=0.1)
    jobs = [
        job(tmp_path / "small", SMALL, optimizer=fast, steps=4),
        job(tmp_path / "large", LARGE, seed=5, recompute=True),
    ]
    together = run_on(workers, partial(curves_in_turn, jobs))
    for job, found in zip(jobs, together, strict=True):
        (staging := job.staging / "alone").mkdir()
        alone = run_on(workers, partial(curves_of, replace(job, staging=staging)))
        assert_curves_agree(found, alone, tolerance=1e-6)
        file = f"step-{job.steps}/weights/adapter_model.safetensors"
        ours, theirs = load_file(job.staging / file), load_file(staging / file)
        assert ours.keys() == theirs.keys()
        assert all(ours[name].equal(theirs[name]) for name in ours)


def open_twice(job, worker, _ranks):
    first = open_on(base := worker.load(job, lambda _event: None), job, [])
    with pytest.raises(RuntimeError, match="one job at a time"):
        open_on(base, job, [])
    first.close()
    return base.user


@pytest.mark.parametrize(
    ("engine", "lora"), [("zero3", SMALL), ("ddp", None)], ids=["zero3", "full"]
)
def test_deepspeed_and_a_full_fine_tune_refuse_a_second_job(tiny_model, tmp_path, engine, lora):
    job = train_job(tiny_model(), tmp_path, lora, engine=SPECS[engine])
    assert run_on(2, partial(open_twice, job)) is None
