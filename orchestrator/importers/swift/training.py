"""`swift` and `megatron`, with `sft` or `rlhf`."""

import math

from orchestrator.importers import common, trainer
from orchestrator.importers.job import Job
from orchestrator.importers.megatron import carry_layout
from orchestrator.importers.reasoning import THINKING, has_reasoning
from orchestrator.importers.sharding import carry_sharding
from orchestrator.importers.swift.datasets import carry_datasets, on_hugging_face
from orchestrator.importers.swift.hub_ids import model_ids
from orchestrator.importers.workers import count_workers

USUAL_BATCH = 16
OTHER_WORK = {
    "num_labels": "seq_cls",
    "infer_backend": "swift infer",
    "sampler_engine": "swift sample",
    "sampler_type": "swift sample",
}
DTYPES = {"bfloat16", "float16", "float32"}


def carry_swift(job: Job, workers: int | None) -> None:
    settings = job.settings
    rate = _carry_model_and_data(job, "lora")
    common.carry_quantization(job, settings, "quant_bits", "quant_method", "bnb_4bit_quant_type")
    trainer.carry_length(job)
    count = count_workers(job, workers)
    sharers = carry_sharding(job, settings)
    for key in ("sequence_parallel_size", "deepspeed_autotp_size"):
        if (size := settings.whole(key, 1, least=1)) > 1:
            settings.lose(key, "each of raysft's workers takes whole rows here")
            sharers *= size
    micro = settings.whole("per_device_train_batch_size", 1, least=1)
    usual = math.ceil(USUAL_BATCH / micro / count)
    accumulation = settings.whole("gradient_accumulation_steps", usual, least=1)
    trainer.carry_batch(job, micro, accumulation, max(1, count // sharers))
    if "gradient_checkpointing" in settings:
        job.put("train.recompute", settings.flag("gradient_checkpointing"))
    trainer.carry_optimizer(job, rate, "cosine", weight_decay=0.1, beta2=0.95)
    trainer.carry_cadence(job, evaluates=True, patience="early_stop_interval")
    common.carry_router(job, "router_aux_loss_coef")


def carry_megatron(job: Job, workers: int | None) -> None:
    settings = job.settings
    rate = _carry_model_and_data(job, "full")
    carry_layout(job, workers)
    steps = settings.whole("train_iters")
    if epochs := settings.number(settings.spelling("num_train_epochs", "max_epochs")):
        job.put("train.epochs", epochs)
    elif steps:
        job.put("train.steps", steps)
    else:
        raise settings.refusal("num_train_epochs", "is missing, and so is train_iters; give one")
    job.put("train.global_batch", settings.whole("global_batch_size", USUAL_BATCH, least=1))
    job.put("train.micro_batch", settings.whole("micro_batch_size", 1, least=1))
    job.put("train.lr", settings.number("lr", rate))
    style = settings.choice("lr_decay_style", "cosine")
    if style not in ("cosine", "linear", "constant"):
        settings.lose("lr_decay_style", "raysft lacks this schedule; cosine stands in")
    job.put("train.schedule", style if style in ("linear", "constant") else "cosine")
    job.put_if_set("train.min_lr_ratio", settings.number("min_lr") / (job.get("train.lr") or 1))
    share, count = settings.number("lr_warmup_fraction"), settings.whole("lr_warmup_iters")
    job.put("train.warmup", share or count)
    trainer.carry_adamw(job, weight_decay=0.1, beta2=0.95, eps="adam_eps")
    job.put("train.max_grad_norm", settings.number("clip_grad", 1) or None)
    every = settings.whole(settings.spelling("eval_interval", "save_interval"))
    job.put_if_set("train.eval_every", every)
    trainer.carry_cadence(job, evaluates=True, patience="early_stop_interval")
    common.carry_router(job, "moe_aux_loss_coeff")


def _carry_model_and_data(job: Job, default_method: str) -> float:
    """Gives the default learning rate, which depends on what is trained."""
    settings = job.settings
    if (task := settings.choice("task_type", "causal_lm")) != "causal_lm":
        raise settings.refusal(
            "task_type", f"is {task[:24]}; {common.ONLY_TUNING} of language models"
        )
    if objective := settings.choice("rlhf_type"):
        if objective not in ("dpo", "orpo"):
            raise settings.refusal("rlhf_type", f"is {objective[:24]}; {common.ONLY_TUNING}")
        if (loss := settings.choice("loss_type", "sigmoid")) != "sigmoid":
            raise settings.refusal("loss_type", f"is {loss[:24]}; {common.ONLY_TUNING}")
        common.carry_objective(job, objective, "beta")
    for key, work in OTHER_WORK.items():
        if key in settings:
            raise settings.refusal(key, f"belongs to {work}; {common.ONLY_TUNING}")
    _carry_model(job)
    method = settings.spelling("tuner_type", "train_type", "sft_type")
    lora = common.trains_lora(job, settings, method, default_method)
    if common.carry_adapter(job, "adapters"):
        common.remark_on_reference(job, "ref_adapters")
    elif lora:
        job.put("lora.rank", settings.whole("lora_rank", 8, least=1))
        job.put("lora.alpha", settings.number("lora_alpha", 32))
        job.put("lora.dropout", settings.number("lora_dropout", 0.05))
        common.carry_targets(job, settings, "target_modules", "modules_to_save")
    carry_datasets(job)
    _carry_template(job)
    _carry_length_limit(job)
    return 1e-4 if lora else 1e-5


def _carry_model(job: Job) -> None:
    settings = job.settings
    common.carry_model(job, "model")
    name = job.get("model.path")
    if not name.startswith("/") and not on_hugging_face(job):
        if (other := model_ids().get(name)) is None:
            settings.remark("model", "a ModelScope id; check that Hugging Face has it too")
        elif other != name:
            job.put("model.path", other)
            settings.remark("model", f"ModelScope's {name} is {other} on Hugging Face")
    trainer.carry_precision(job)
    if dtype := settings.choice("torch_dtype").removeprefix("torch."):
        if dtype not in DTYPES:
            raise settings.refusal("torch_dtype", "should be bfloat16, float16 or float32")
        job.put("model.dtype", job.get("model.dtype") or dtype)


def _carry_template(job: Job) -> None:
    settings = job.settings
    job.put_if_set("model.template", settings.text("template"))
    if settings.is_known("system") and not str(settings.peek("system")).endswith(".txt"):
        job.put_if_set("data.system", settings.text("system").replace("\\n", "\n"))
    scales = set(settings.choice("loss_scale", "default").split("+"))
    if "last_round" in scales:
        job.put("data.train_on", "last")
    if "all" in scales and not job.get("train.objective"):
        job.put("train.on_prompts", True)
    if scales - {"default", "last_round", "all", "ignore_empty_think"}:
        settings.lose(
            "loss_scale", "raysft trains on the answers' tokens, all with the same weight"
        )
    _carry_thinking(job, ignores_empty="ignore_empty_think" in scales)


def _carry_thinking(job: Job, *, ignores_empty: bool) -> None:
    """ms-swift trains the reasoning that rows have. Its enable_thinking is for inference."""
    settings = job.settings
    asked = settings.flag("enable_thinking") if "enable_thinking" in settings else None
    if has_reasoning(job):
        job.put(THINKING, True)
        settings.remark(
            "dataset",
            "rows have reasoning, so thinking is on and all are trained. A row without any also "
            "learns to close an empty think block",
        )
    elif ignores_empty:  # The block is then part of the prompt.
        job.put(THINKING, False)
    elif asked is not None:
        job.put(THINKING, asked)


def _carry_length_limit(job: Job) -> None:
    settings = job.settings
    length = settings.whole("max_length") or settings.whole("max_model_len")
    job.put_if_set("data.max_length", length)
    strategy = settings.choice("truncation_strategy", "delete")
    job.put("data.overlong", "drop" if strategy == "delete" else "truncate")
    if strategy not in ("delete", "right"):
        settings.lose("truncation_strategy", "raysft cuts a long row at its end")
    # raysft finds other rows bad than ms-swift does, so to skip them would lose rows that it trains.
    if "strict" in settings and not settings.flag("strict"):
        settings.lose("strict", "a bad row stops raysft, unless you set data.skip_bad_rows=true")
