"""`axolotl train`."""

import re

from orchestrator.importers import common, trainer
from orchestrator.importers.axolotl.datasets import carry_datasets
from orchestrator.importers.axolotl.layout import carry_layout
from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings, truth

OTHER_WORK = {
    "reward_model": f"this trains a reward model; {common.ONLY_TUNING}",
    "process_reward_model": f"this trains a reward model; {common.ONLY_TUNING}",
    "pretraining_dataset": f"this is pretraining on a stream; {common.ONLY_TUNING}",
    "reinit_weights": f"this trains from random weights; {common.ONLY_TUNING}",
    "diffusion": f"this trains a diffusion model; {common.ONLY_TUNING}",
    "processor_type": f"this trains on images or sound, and {common.TEXT_ONLY}",
}
# These change the speed, the layout or the logs.
HARMLESS_PLUGINS = re.compile(
    r"axolotl\.integrations\.(cut_cross_entropy|liger|kernels|swanlab|expert_parallel)\.\w+"
)


def carry_axolotl(job: Job, workers: int | None) -> None:
    settings = job.settings
    for key, why in OTHER_WORK.items():
        if key in settings and truth(settings.peek(key)) is not False:
            raise settings.refusal(key, f"is set, so {why}")
    if others := [
        name for name in settings.items("plugins") if not HARMLESS_PLUGINS.fullmatch(name)
    ]:
        settings.lose("plugins", f"raysft runs no plugins, such as {others[0][:80]}")
    common.carry_model(job, "base_model")
    _carry_objective(job)
    _carry_precision(job)
    _carry_adapter(job)
    carry_datasets(job)
    trainer.carry_length(job, usual_epochs=1)
    replicas, micro = carry_layout(job, workers), settings.whole("micro_batch_size", 1, least=1)
    usual = max(1, settings.whole("batch_size") // micro)
    trainer.carry_batch(
        job, micro, settings.whole("gradient_accumulation_steps", usual, least=1), replicas
    )
    if "gradient_checkpointing" in settings:  # It may also name a way of offloading.
        job.put("train.recompute", truth(settings.value("gradient_checkpointing")) is not False)
    _carry_schedule(job)
    _carry_cadence(job)


def _carry_objective(job: Job) -> None:
    if not (objective := job.settings.choice("rl")):
        return
    if objective not in ("dpo", "orpo"):
        raise job.settings.refusal("rl", f"is {objective[:24]}; {common.ONLY_TUNING}")
    common.carry_objective(
        job, objective, job.settings.spelling("rl_beta", "orpo_alpha", "dpo_beta")
    )


def _carry_precision(job: Job) -> None:
    """Its `bf16: auto` is ours."""
    settings = job.settings
    bfloat16 = [truth(settings.value(key)) for key in ("bf16", "bfloat16")]
    float16 = [truth(settings.value(key)) for key in ("fp16", "float16")]
    if any(bfloat16) or (any(float16) and bfloat16[0] is False):
        job.put("model.dtype", "bfloat16" if any(bfloat16) else "float16")


def _carry_adapter(job: Job) -> None:
    settings = job.settings
    if (method := settings.choice("adapter", "")) not in ("", "lora", "qlora"):
        raise settings.refusal("adapter", f"is {method[:24]}; raysft trains LoRA or all weights")
    if not method:
        job.put("lora", None)
    elif common.carry_adapter(job, "lora_model_dir"):
        common.remark_on_reference(job, "ref_adapters")
    else:
        job.put("lora.rank", settings.whole("lora_r", 8, least=1))
        job.put("lora.alpha", settings.number("lora_alpha", 8))
        job.put("lora.dropout", settings.number("lora_dropout"))
        common.carry_targets(
            job, settings, "lora_target_modules", "lora_modules_to_save", _targets(settings)
        )
    if settings.flag("load_in_8bit"):
        settings.lose(
            "load_in_8bit", "the model is left whole; set model.quantize=nf4 if it does not fit"
        )
    if settings.flag("load_in_4bit"):
        given = settings.section("bnb_config_kwargs")
        given.add("load_in_4bit", "4", settings.where("load_in_4bit"))
        common.carry_quantization(job, given, "load_in_4bit", "quant_method", "bnb_4bit_quant_type")
        if job.get("model.quantize") and settings.flag("quantize_moe_experts"):
            del job.config["model"]["quantize_experts"]


def _targets(settings: Settings) -> list[str]:
    """Here a projection's name means the experts' too, and there they are named apart."""
    given = settings.value("lora_target_modules")
    names = settings.items("lora_target_modules")
    if isinstance(given, str) and not re.fullmatch(r"[\w.-]+", given):
        groups = re.findall(r"\(([\w|]+)\)_proj\b", given)
        names = [f"{name}_proj" for group in groups for name in group.split("|")]
        names += re.findall(r"\b[a-z_]+_proj(?:_[a-z]+)?\b", given)
        if not names:
            raise settings.refusal(
                "lora_target_modules", "is a pattern; list the layers' names instead"
            )
        settings.remark(
            "lora_target_modules", "its pattern is read as these layers' names, in every text layer"
        )
    if settings.flag("lora_target_linear"):
        names = ["all-linear"]
    elif not names and "lora_target_parameters" not in settings:
        names = ["q_proj", "v_proj"]  # PEFT's own, for most models.
    experts = settings.items("lora_target_parameters")
    return list(dict.fromkeys([*names, *["experts"] * bool(experts and "all-linear" not in names)]))


def _carry_schedule(job: Job) -> None:
    settings = job.settings
    if "learning_rate" not in settings:
        raise settings.refusal("learning_rate", "is missing")
    trainer.carry_optimizer(job, 0, "cosine", weight_decay=0, beta2=0.999)
    if "warmup_steps" not in settings and "warmup_ratio" not in settings:
        job.put("train.warmup", 0.03 * (job.get("train.schedule") != "constant"))
    if job.get("train.schedule") == "cosine" and (floor := settings.number("cosine_min_lr_ratio")):
        job.put(*(("train.schedule", "constant") if floor >= 1 else ("train.min_lr_ratio", floor)))


def _carry_cadence(job: Job) -> None:
    settings, never = job.settings, job.get("train.eval_every") == "never"
    trainer.carry_cadence(job, evaluates=True, patience="early_stopping_patience")
    if never:
        job.put("train.eval_every", "never")
        settings.skip("evals_per_epoch")
    elif (count := settings.whole("evals_per_epoch")) == 1:
        job.put("train.eval_every", "epoch")
    elif count:
        settings.lose(
            "evals_per_epoch", "raysft validates five times in a run; see train.eval_every"
        )
