"""The arguments of transformers' Trainer, which LLaMA-Factory, `swift sft` and Axolotl all take."""

from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings

# Those of transformers' schedules that are ours, or as good as ours.
SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",  # It has one cycle, unless lr_scheduler_kwargs says more.
    "cosine_with_min_lr": "cosine",
    "warmup_stable_decay": "wsd",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
NEAREST_SCHEDULES = {"polynomial": "linear"}


def carry_batch(job: Job, micro: int, accumulation: int, replicas: int) -> None:
    job.put("train.global_batch", micro * accumulation * replicas)
    job.put("train.micro_batch", micro)
    job.settings.notes.remarks.append(
        f"Global batch: {micro * accumulation * replicas} = micro-batch {micro} x accumulation "
        f"{accumulation} x data-parallel size {replicas}."
    )


def carry_length(job: Job, usual_epochs: int = 3) -> None:
    settings = job.settings
    epochs = settings.number(settings.spelling("num_train_epochs", "num_epochs"), usual_epochs)
    if (steps := settings.whole("max_steps", -1, least=-1)) > 0:
        job.put("train.steps", steps)
    else:
        job.put("train.epochs", epochs)


def carry_optimizer(job: Job, lr: float, schedule: str, weight_decay: float, beta2: float) -> None:
    """The arguments are what an absent key means to the other tool."""
    settings = job.settings
    job.put("train.lr", settings.number("learning_rate", lr))
    _carry_schedule(job, settings.spelling("lr_scheduler_type", "lr_scheduler"), schedule)
    carry_adamw(job, weight_decay, beta2, eps="adam_epsilon")
    job.put("train.max_grad_norm", max(0, settings.number("max_grad_norm", 1, least=-1)) or None)


def carry_adamw(job: Job, weight_decay: float, beta2: float, *, eps: str) -> None:
    settings = job.settings
    job.put("train.weight_decay", settings.number("weight_decay", weight_decay))
    betas = [settings.number("adam_beta1", 0.9), settings.number("adam_beta2", beta2)]
    job.put("train.betas", betas)
    if eps in settings:
        job.put("train.eps", settings.number(eps))


def _carry_schedule(job: Job, key: str, default: str) -> None:
    settings = job.settings
    name = settings.choice(key, default)
    job.put("train.schedule", SCHEDULES.get(name) or NEAREST_SCHEDULES.get(name, "cosine"))
    if name not in SCHEDULES:
        settings.lose(
            key,
            f"it is not carried over as it is; {job.get('train.schedule')} stands in",
        )
    steps, share = settings.number("warmup_steps"), settings.number("warmup_ratio")
    if share >= 1 and not steps:
        raise settings.refusal("warmup_ratio", "should be below 1; for a count, use warmup_steps")
    warmup = int(steps) if steps >= 1 else steps or share
    if name == "constant" and warmup:
        settings.remark(key, "transformers' `constant` skips the warm-up")
    job.put("train.warmup", 0 if name == "constant" else warmup)
    if name in ("cosine_with_min_lr", "warmup_stable_decay"):
        _carry_schedule_options(job, settings.section("lr_scheduler_kwargs"))


def _carry_schedule_options(job: Job, options: Settings) -> None:
    share = options.number(options.spelling("min_lr_rate", "min_lr_ratio"))
    job.put_if_set(
        "train.min_lr_ratio", share or options.number("min_lr") / (job.get("train.lr") or 1)
    )
    if job.get("train.schedule") != "wsd":
        return
    if (steps := job.get("train.steps")) and (decay := options.whole("num_decay_steps")):
        job.put("train.decay", min(1, decay / steps))
        options.skip("num_stable_steps")
    else:
        job.settings.notes.lost.append(
            "The learning rate falls in the last tenth of the steps; see train.decay."
        )


def carry_cadence(job: Job, *, evaluates: bool, patience: str) -> None:
    """raysft validates and saves together, so one interval stands for their two."""
    settings = job.settings
    strategy = settings.spelling("eval_strategy", "evaluation_strategy")
    saving = settings.choice("save_strategy", "steps")
    kind = settings.choice(strategy, saving if evaluates else "no")
    key = settings.spelling("eval_steps", "save_steps") if kind != "no" else "save_steps"
    if kind == "epoch" or (kind, saving) == ("no", "epoch"):
        job.put("train.eval_every", "epoch")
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
