"""Several adapters in one pass over the base. Each must have the curve that it has alone."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import plain
from tests.support.engines import SPECS, assert_curves_agree, curves_in, train_job, write_rows
from tests.support.gloo import run_on
from trainers.batching.order import validation_order
from trainers.batching.tokens import TokenFile
from trainers.events import Measured, RowLosses
from trainers.job import (
    EngineSpec,
    LoraSpec,
    MicroBatchLimit,
    OptimizerSpec,
    SharedJob,
    shared_part,
)

DENSE = LoraSpec(2, 4, ("q_proj", "v_proj", "down_proj"))
EXPERTS = LoraSpec(2, 4, ("q_proj",), ("experts.gate_up_proj", "experts.down_proj"))
WEIGHTS = "weights/adapter_model.safetensors"


def trials(model, folder, lora, quantize=None, **shared):
    """Three that differ in all that members may, so that one leaves before the others."""
    own = [
        ({}, {"optimizer": OptimizerSpec(1e-2, eps=1e-5, max_grad_norm=0.1), "steps": 4}),
        (
            {"rank": 9, "alpha": 3, "rslora": True},
            {"optimizer": OptimizerSpec(3e-3, "cosine", 2, 0.5, (0.8, 0.9), 1e-5, None)},
        ),
        ({"rank": 4}, {"optimizer": OptimizerSpec(5e-3, eps=1e-4), "eval_every": 2}),
    ]
    jobs = [
        train_job(model, folder / str(number), replace(lora, **spec), **shared | changes)
        for number, (spec, changes) in enumerate(own)
    ]
    jobs = [replace(job, model=replace(job.model, quantize=quantize)) for job in jobs]
    assert len({repr(shared_part(job)) for job in jobs}) == 1
    return jobs


def together(workers, jobs):
    """Each member's events and outcome."""
    events = []
    outcome = run_on(workers, SharedJob(tuple(jobs)), events.append)
    return [[e for e in events if e.member == n] for n in range(len(jobs))], outcome.members


def alone(workers, job):
    (staging := job.staging / "alone").mkdir()
    events = []
    run_on(workers, replace(job, staging=staging), events.append)
    return events


def assert_as_if_alone(workers, job, events, tolerance=1e-4):
    assert_curves_agree(curves_in(events), curves_in(alone(workers, job)), tolerance)
    last = f"step-{job.steps}"
    for file in (WEIGHTS, "optimizer/state.safetensors"):
        ours, theirs = (load_file(at / last / file) for at in (job.staging, job.staging / "alone"))
        torch.testing.assert_close(ours, theirs, atol=10 * tolerance, rtol=10 * tolerance)


@pytest.mark.parametrize(
    ("kind", "lora", "engine", "workers", "options"),
    [
        ("llama", DENSE, "ddp", 1, {}),
        ("llama", replace(DENSE, dropout=0.2), "ddp", 2, {"micro_batch": MicroBatchLimit(3)}),
        ("qwen3_moe", EXPERTS, "zero3", 2, {"micro_batch": MicroBatchLimit(3)}),
        ("qwen3_moe", EXPERTS, "fsdp", 3, {"recompute": True}),
        ("qwen3", DENSE, "fsdp", 2, {"quantize": "nf4"}),
        ("qwen3_5_moe", EXPERTS, "divided", 4, {"quantize": "nf4"}),
        ("qwen3", DENSE, "zero3", 2, {"recompute": True}),
        ("gpt_oss", EXPERTS, "zero2", 2, {}),
        ("qwen3_5", DENSE, "ddp", 1, {}),
        ("gpt2", LoraSpec(2, 4, ("c_attn", "c_fc")), "ddp", 1, {}),
    ],
)
def test_each_member_has_the_curve_and_the_checkpoint_of_training_alone(
    tiny_model, tmp_path, kind, lora, engine, workers, options
):
    spec = EngineSpec("fsdp", ep=2, cp=2) if engine == "divided" else SPECS[engine]
    jobs = trials(tiny_model(kind), tmp_path, lora, engine=spec, **options)
    events, outcomes = together(workers, jobs)
    assert [(outcome.ending, outcome.step) for outcome in outcomes] == [
        ("completed", job.steps) for job in jobs
    ]
    for job, own in zip(jobs[:2], events, strict=False):
        assert_as_if_alone(workers, job, own)


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
def test_members_join_from_checkpoints_and_one_that_diverges_spoils_none(
    tiny_model, tmp_path, engine
):
    first, second, third = trials(tiny_model("qwen3_moe"), tmp_path, EXPERTS, engine=SPECS[engine])
    wild = replace(first, optimizer=OptimizerSpec(1e30), steps=6)
    # One begins alone and one in another pass, and they stop at different steps.
    run_on(2, replace(second, until_step=1), (begun := []).append)
    (_, shared), _ = together(2, [replace(first, until_step=1), replace(third, until_step=3)])
    resumed = [
        replace(job, from_checkpoint=job.staging / f"step-{step}")
        for job, step in ((second, 1), (third, 3))
    ]
    events, outcomes = together(2, [resumed[0], wild, resumed[1]])
    assert [outcome.ending for outcome in outcomes] == ["completed", "diverged", "completed"]
    assert_as_if_alone(2, second, begun + events[0])
    assert_as_if_alone(2, third, shared + events[2])


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_bfloat16_follows_the_job_alone(tiny_model, tmp_path, engine):
    jobs = trials(
        tiny_model("qwen3_moe"), tmp_path, EXPERTS, engine=SPECS[engine], dtype="bfloat16"
    )
    events, _ = together(2, jobs)
    found, expected = curves_in(events[0]), curves_in(alone(2, jobs[0]))
    for name in ("loss", "val_loss"):
        assert found[name] == pytest.approx(expected[name], abs=0.02)
    assert found["val_loss"][-1] < found["val_loss"][0] - 0.05


@pytest.mark.parametrize("shared", [False, True])
def test_a_rung_scores_a_sample_and_is_no_validation(tiny_model, tmp_path, shared):
    rows = write_rows(tmp_path / "rows.arrow", [2, 1, 3, 1, 1, 2, 1])
    settings = {"validation_tokens": rows, "tells_row_losses": True, "until_step": 2}
    job, _, every_two = trials(
        tiny_model(), tmp_path, DENSE, micro_batch=MicroBatchLimit(2), **settings
    )
    sampled = replace(every_two, eval_every=5, staging=job.staging, rung_rows=range(1, 4))
    if shared:
        (own, whole), _ = together(2, [sampled, every_two])
    else:
        own, whole = alone(2, sampled), alone(2, every_two)
    sample, everything = (
        [e for e in told if isinstance(e, RowLosses)][-1] for told in (own, whole)
    )
    assert (sample.step, sample.first, sample.weights) == (2, 1, everything.weights[1:4])
    assert sample.losses == pytest.approx(everything.losses[1:4], abs=1e-4)
    mean = sum(everything.losses) / sum(everything.weights)
    assert curves_in(whole)["val_loss"][-1] == pytest.approx(mean, abs=1e-5)
    assert len(curves_in(own)["val_loss"]) == 1


@pytest.mark.parametrize("engine", ["shared", "ddp", "zero2", "zero3", "fsdp"])
def test_a_rung_scores_the_mean_of_recent_weights_across_restarts(tiny_model, tmp_path, engine):
    spec = SPECS.get(engine, SPECS["ddp"])
    job, other, _ = trials(
        tiny_model(), tmp_path, DENSE, engine=spec, eval_every=1, rung_rows=range(2)
    )
    job, told = replace(job, averaged_steps=(2, 3), steps=6), []
    for start, until, rows in ((0, 2, range(0)), (2, 3, range(2)), (3, 3, range(2, 3))):
        checkpoint = job.staging / f"step-{start}" if start else None
        part = replace(job, from_checkpoint=checkpoint, until_step=until, rung_rows=rows)
        run_on(2, SharedJob((part, other)) if engine == "shared" else part, told.append)
    found = [x for event in told if isinstance(event, RowLosses) for x in event.losses]

    two, three = (load_file(job.staging / f"step-{step}" / WEIGHTS) for step in (2, 3))
    model = PeftModel.from_pretrained(
        plain.load_base(job.model.folder), job.staging / "step-3/weights"
    )
    file = TokenFile(job.validation_tokens)

    def loss_of(row):
        total = 0
        for sequence in map(file.sequence, file.sequences_of(row)):
            ids, labelled = torch.tensor(sequence.input_ids).long(), torch.tensor(sequence.labelled)
            total += plain.mean_loss(model, [(ids, ids.where(labelled, -100))]) * labelled.sum()
        return total.item()

    assert found != pytest.approx(list(map(loss_of, validation_order(3))), abs=1e-2)
    set_peft_model_state_dict(model, {name: (two[name] + three[name]) / 2 for name in two})
    assert found == pytest.approx(list(map(loss_of, validation_order(3))), abs=1e-3)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        self.counts[str(func)] += not func.is_view
        return func(*args, **kwargs or {})


def operations_of_a_step(job, worker, _ranks):
    counts = {}

    def note(event):
        if isinstance(event, Measured) and event.member == 0:
            counts[event.metrics["step"]] = operations.counts.copy()

    with Operations() as operations:
        worker.run(job, note)
    return counts[3] - counts[2] if counts else None


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_operations_and_collectives_do_not_grow_with_the_members(tiny_model, tmp_path, engine):
    job = partial(train_job, tiny_model("qwen3_moe"), lora=EXPERTS, engine=SPECS[engine])
    jobs = tuple(job(folder=tmp_path / str(n), steps=4, eval_every=4) for n in range(6))
    few, many = (run_on(2, partial(operations_of_a_step, SharedJob(jobs[:n]))) for n in (2, 6))
    assert any("c10d" in name for name in few) and few.total() > 200
    assert many == few
