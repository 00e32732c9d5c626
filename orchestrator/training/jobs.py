"""Turns a config into the job that the workers get."""

import math

from orchestrator import events
from orchestrator.config.deepspeed_json import passed_through
from orchestrator.config.schema import Config, TrainSection
from orchestrator.data.cache import key_of
from orchestrator.errors import InputError
from orchestrator.planning.layout import Layout
from orchestrator.planning.megatron.pipeline import format_stages
from orchestrator.planning.megatron.rules import megatron_targets
from orchestrator.runs.folder import RunFolder
from orchestrator.training.inputs import Inputs
from trainers.batching.order import steps_per_epoch
from trainers.job import EngineSpec, MegatronSpec, ObjectiveSpec, OptimizerSpec, TrainJob

DEFAULT_VALIDATIONS, LONGEST_DEFAULT_INTERVAL = 5, 500
NEVER = 2**32 - 1


def engine_spec(config: Config, layout: Layout) -> EngineSpec:
    parallel = config.parallel
    if parallel.engine == "megatron":
        axes = (layout.tp, layout.pp, layout.ep, layout.etp)
        stages, targets = format_stages(layout.stages), megatron_targets(config)
        return EngineSpec(
            "megatron",
            megatron=MegatronSpec(*axes, stages, parallel.mtp, targets, parallel.megatron),
        )
    return EngineSpec(
        name=parallel.engine,
        zero=parallel.zero,
        offload_optimizer=parallel.offload_optimizer,
        offload_parameters=parallel.offload_parameters,
        nvme_path=parallel.nvme_path,
        deepspeed_options=passed_through(parallel),
        hybrid=parallel.hybrid,
        ep=layout.ep,
        cp=layout.cp,
    )


def total_steps(train: TrainSection, rows: int) -> int:
    steps = train.steps or _ceiling((train.epochs or 0) * steps_per_epoch(rows, train.global_batch))
    if not 0 < steps < 2**32:
        raise InputError(
            f"train.epochs: {train.epochs:g} would be {steps:,} steps. Give a usual number, such as 3."
        )
    return steps


def _eval_interval(train: TrainSection, rows: int, steps: int) -> int:
    if train.eval_every == "epoch":
        return steps_per_epoch(rows, train.global_batch)
    if train.eval_every == "never":  # The first and the last step are always measured.
        return NEVER
    default = min(math.ceil(steps / DEFAULT_VALIDATIONS), LONGEST_DEFAULT_INTERVAL)
    return train.eval_every or default


def train_job(inputs: Inputs, folder: RunFolder) -> TrainJob:
    """Its micro-batch and recompute are filled in once the workers' memory is known."""
    config = inputs.config
    train, rows = config.train, inputs.data.train.counts.kept
    steps = total_steps(train, rows)
    warmup = int(train.warmup) if train.warmup >= 1 else _ceiling(train.warmup * steps)
    if steps == 1 and train.warmup < 1:
        warmup = 0  # A warm-up begins at rate 0, and that would be the whole run.
    eval_every = _eval_interval(train, rows, steps)
    if (began := inputs.schedule) and train.schedule == "constant":  # It may have been made longer.
        warmup, eval_every = began.warmup_steps, began.eval_every
    if warmup >= steps:
        events.warn(f"train.warmup covers all {steps} steps, so train.lr is never reached.")
    if train.global_batch > rows:
        events.warn(
            f"train.global_batch is {train.global_batch}, but a step can hold only the {rows} rows."
        )
    return TrainJob(
        model=inputs.model.spec,
        engine=engine_spec(config, inputs.layout),
        lora=inputs.lora,
        optimizer=OptimizerSpec(
            train.lr,
            train.schedule,
            warmup,
            train.weight_decay,
            train.betas,
            train.eps,
            train.max_grad_norm,
            train.min_lr_ratio,
            _ceiling(train.decay * steps),
            eight_bit=train.optimizer == "adamw_8bit",
        ),
        seed=config.seed,
        train_tokens=folder.tokens("train"),
        validation_tokens=folder.tokens("validation"),
        staging=folder.staging,
        steps=steps,
        global_batch=train.global_batch,
        eval_every=eval_every,
        patience=train.patience,
        save_seconds=train.save_minutes and 60 * train.save_minutes,
        train_router=train.router,
        router_balance=train.router_balance,
        on_prompts=train.on_prompts,
        neftune_alpha=train.neftune_alpha,
        label=config.name,
        objective=ObjectiveSpec(train.objective, {"beta": train.beta} if config.paired else {}),
        start=folder.start if inputs.lineage.adapter else None,
        reference_key=_reference_key(inputs) if config.paired else "",
    )


def _reference_key(inputs: Inputs) -> str:
    data, spec, adapter = inputs.data, inputs.model.spec, inputs.lineage.adapter
    weights = (
        inputs.model.fingerprint,
        spec.dtype,
        spec.quantize,
        spec.quantize_experts,
        spec.rope_scaling,
    )
    tokens = data.train.counts.token_sha256, data.validation.counts.token_sha256
    return key_of(weights, adapter and adapter.sha256, tokens)[:16]


def _ceiling(value: float) -> int:
    """0.07 * 100 is a hair over 7 in floating point."""
    return math.ceil(round(value, 9))
