"""Runs a plan's job on a real `Worker`, as one rank of a fake group. It spoils the process for all else."""

import gc
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.trace import group, kernels, values
from benchmarks.trace.tensors import FakeTensors
from orchestrator.models.model import Model
from orchestrator.planning.estimates.workload import Workload
from orchestrator.planning.generation.plan import GenerationPlan
from orchestrator.planning.plan import Plan
from orchestrator.training.jobs import engine_spec
from trainers.job import AnswerJob, Job, LoraSpec, ModelSpec, OptimizerSpec, TrainJob
from trainers.worker import Worker

# The second step has the optimizer's state, and the second micro-batch has the first one's gradients.
STEPS, MICRO_BATCHES = 2, 2
NEVER_CHOSEN = 1
"""All logits read as zeros, so every answer is of token 0."""


@dataclass(frozen=True)
class Peak:
    size: int
    tensors: list[tuple[str, int, int]]


def trace_training(plan: Plan, model: Model, lora: LoraSpec | None, home: Path) -> Peak:
    work, config = plan.work, plan.work.config
    replicas, vocabulary = work.layout.dense_dp, work.shape.vocabulary
    rows = min(config.train.global_batch, MICRO_BATCHES * work.rows * replicas)
    job = TrainJob(
        model=_weightless(model, home),
        engine=engine_spec(config, work.layout),
        lora=lora,
        optimizer=OptimizerSpec(config.train.lr, max_grad_norm=config.train.max_grad_norm),
        seed=config.seed,
        train_tokens=values.write_rows(home / "train.arrow", [work.length] * rows, vocabulary),
        validation_tokens=values.write_rows(home / "validation.arrow", [work.length], vocabulary),
        staging=home,
        steps=STEPS,
        global_batch=rows,
        eval_every=STEPS,
        micro_batch=plan.work.micro_batch,
        recompute=work.recompute,
        kept_layers=work.kept_layers,
        train_router=config.train.router,
        base_validation={"step": 0, "val_loss": 0.0},
    )
    return _run([job], work, model, work.layout.world, 0)


def trace_answering(
    plan: GenerationPlan, work: Workload, model: Model, lora: LoraSpec | None, home: Path, rank: int
) -> Peak:
    """Each copy of the model has one full batch, with a token of padding."""
    load, config = plan.load, work.config
    lengths = [load.prompt - (row >= plan.copies) for row in range(plan.batch * plan.copies)]
    job = AnswerJob(
        model=_weightless(model, home),
        engine=plan.engine(config),
        adapter=lora and values.write_adapter(model, lora, home / "adapter"),
        prompts=values.write_rows(
            home / "test.arrow", lengths, work.shape.vocabulary, prompts=True
        ),
        stop_tokens=(NEVER_CHOSEN,),
        max_new_tokens=load.new_tokens,
        batch=plan.batch,
        prefill_tokens=load.prefill_tokens,
    )
    # A base takes less than its adapter, unless transformers' own experts decode for it.
    jobs = [replace(job, adapter=None), job] if lora and work.shape.experts else [job]
    return _run(jobs, work, model, plan.workers, rank)


def _weightless(model: Model, home: Path) -> ModelSpec:
    values.write_model(model.skeleton, model.spec.folder, home / "model")
    dtype = "bfloat16" if model.spec.dtype == "auto" else model.spec.dtype
    return replace(model.spec, folder=home / "model", hub_id=None, uri=None, dtype=dtype)


def _run(jobs: list[Job], work: Workload, model: Model, workers: int, rank: int) -> Peak:
    fake, shape, job = FakeTensors(), work.shape, jobs[0]
    ranks = group.join(fake, rank, workers, work.node_size)
    kernels.install(fake)
    kernels.install_linear_attention(
        type(model.skeleton), delta_rule=shape.fused_delta_rule, convolution=shape.fused_convolution
    )
    if job.model.quantize:
        kernels.install_nf4(fake)
    if job.engine.name == "deepspeed":
        _configure_deepspeed_for_gpus()
    if job.engine.megatron:
        from benchmarks.trace import megatron

        megatron.install(job.model.folder)
    values.install(fake)
    gc.freeze()
    fake.install()
    worker = Worker(ranks)
    for job in jobs:
        if (ending := worker.run(job, lambda _event: None).ending) != "completed":
            raise RuntimeError(f"The traced job ended as {ending}, before its peak.")
    return Peak(fake.ledger.peak, fake.ledger.at_peak())


def _configure_deepspeed_for_gpus() -> None:
    """On a CPU the engine turns prefetching off."""
    from trainers.engines import deepspeed as engine

    configure, gpu = engine.deepspeed_config, torch.device("cuda")
    engine.deepspeed_config = lambda spec, dtype, _cpu, *rest: configure(spec, dtype, gpu, *rest)
