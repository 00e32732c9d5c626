"""The arguments of transformers' Trainer, which LLaMA-Factory and `swift sft` both take."""

from orchestrator.importers.job import Job

# Those of transformers' schedules that are ours, or as good as ours.
SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",  # It has one cycle, unless lr_scheduler_kwargs says more.
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
NEAREST_SCHEDULES = {"polynomial": "linear", "warmup_stable_decay": "wsd"}
ADAMW = (
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_hf",
    "adamw_apex_fused",
    "adamw_torch_npu_fused",
)


def carry_batch(job: Job, micro: int, accumulation: int, replicas: int) -> None:
    job.put("train.global_batch", micro * accumulation * replicas)
    job.put("train.micro_batch", micro)
    job.settings.notes.remarks.append(
        f"Global batch: {micro * accumulation * replicas} = micro-batch {micro} x accumulation "
        f"{accumulation} x data-parallel size {replicas}."
    )


def carry_length(job: Job) -> None:
    settings = job.settings
    epochs = settings.number("num_train_epochs", 3)
    if (steps := settings.whole("max_steps", -1, least=-1)) > 0:
        job.put("train.steps", steps)
    else:
        job.put("train.epochs", epochs)


def carry_optimizer(job: Job, lr: float, schedule: str, weight_decay: float, beta2: float) -> None:
    """The arguments are what an absent key means to the other tool."""
    settings = job.settings
    job.put("train.lr", settings.number("learning_rate", lr))
    _carry_schedule(job, settings.choice("lr_scheduler_type", schedule))
    carry_adamw(job, weight_decay, beta2, eps="adam_epsilon")
    job.put("train.max_grad_norm", max(0, settings.number("max_grad_norm", 1, least=-1)) or None)
    if settings.choice("optim", ADAMW[0]) not in ADAMW:
        settings.lose("optim", "raysft trains with plain AdamW")


def carry_adamw(job: Job, weight_decay: float, beta2: float, *, eps: str) -> None:
    settings = job.settings
    job.put("train.weight_decay", settings.number("weight_decay", weight_decay))
    betas = [settings.number("adam_beta1", 0.9), settings.number("adam_beta2", beta2)]
    job.put("train.betas", betas)
    if eps in settings:
        job.put("train.eps", settings.number(eps))


def _carry_schedule(job: Job, name: str) -> None:
    settings = job.settings
    job.put("train.schedule", SCHEDULES.get(name) or NEAREST_SCHEDULES.get(name, "cosine"))
    if name not in SCHEDULES:
        settings.lose(
            "lr_scheduler_type",
            f"it is not carried over as it is; {job.get('train.schedule')} stands in",
        )
    steps, share = settings.number("warmup_steps"), settings.number("warmup_ratio")
    if share >= 1 and not steps:
        raise settings.refusal("warmup_ratio", "should be below 1; for a count, use warmup_steps")
    warmup = int(steps) if steps >= 1 else steps or share
    if name == "constant" and warmup:
        settings.remark("lr_scheduler_type", "transformers' `constant` skips the warm-up")
    job.put("train.warmup", 0 if name == "constant" else warmup)


def carry_cadence(job: Job, *, evaluates: bool, patience: str) -> None:
    """raysft validates and saves together, so one interval stands for their two."""
    settings = job.settings
    strategy = settings.spelling("eval_strategy", "evaluation_strategy")
    saving = settings.choice("save_strategy", "steps")
    kind = settings.choice(strategy, saving if evaluates else "no")
    key = settings.spelling("eval_steps", "save_steps") if kind != "no" else "save_steps"
    if kind == "epoch" or (kind, saving) == ("no", "epoch"):
        named = strategy if kind == "epoch" and strategy in settings else "save_strategy"
        settings.lose(named, "raysft validates and saves by steps; see train.eval_every")
    elif 0 < (every := settings.number(key)) < 1:
        settings.lose(key, "train.eval_every is a number of steps, not a share")
    elif every:
        job.put("train.eval_every", int(every))
    if (kept := settings.whole("save_total_limit", least=-1)) > 0:
        job.put("train.keep_checkpoints", kept)
    job.put("train.patience", settings.whole(patience) or None)


def carry_precision(job: Job) -> None:
    """Without either flag both tools follow the model, as `auto` does."""
    settings = job.settings
    bfloat16, float16 = settings.flag("bf16"), settings.flag("fp16")
    mixed = job.launch.choice("mixed_precision")
    if bfloat16 or (mixed == "bf16" and not float16):
        job.put("model.dtype", "bfloat16")
    elif float16 or mixed == "fp16":
        job.put("model.dtype", "float16")
