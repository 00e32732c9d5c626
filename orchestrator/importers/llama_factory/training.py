"""`llamafactory-cli train`."""

from orchestrator.importers import common, trainer
from orchestrator.importers.job import Job
from orchestrator.importers.llama_factory.datasets import carry_datasets
from orchestrator.importers.megatron import AXES, carry_layout
from orchestrator.importers.reasoning import THINKING, has_reasoning
from orchestrator.importers.settings import Settings, truth
from orchestrator.importers.sharding import carry_sharding
from orchestrator.importers.workers import count_workers

STAGES = {
    "pt": "pretraining",
    "rm": "reward modelling",
    "ppo": "reinforcement learning",
    "kto": "training on single rated answers",
}


def carry_llama_factory(job: Job, workers: int | None) -> None:
    settings = job.settings
    _refuse_other_work(settings)
    common.carry_model(job, "model_name_or_path")
    trainer.carry_precision(job)
    if settings.flag("pure_bf16"):
        job.put("model.dtype", "bfloat16")
    lora = common.trains_lora(job, settings, "finetuning_type", "lora")
    if not common.carry_adapter(job, "adapter_name_or_path") and lora:
        job.put("lora.rank", rank := settings.whole("lora_rank", 8, least=1))
        job.put("lora.alpha", settings.number("lora_alpha") or 2 * rank)
        job.put("lora.dropout", settings.number("lora_dropout"))
        common.carry_targets(job, settings, "lora_target", "additional_target")
    if settings.choice("stage", "sft") == "dpo":
        common.carry_preference_loss(job)
        common.remark_on_reference(job, "ref_model_adapters")
    common.carry_quantization(
        job, settings, "quantization_bit", "quantization_method", "quantization_type"
    )
    carry_datasets(job)
    _carry_template(job)
    trainer.carry_length(job)
    backend = job.environment.spelling("USE_MCA", "USE_MEGATRON_BRIDGE")
    if job.environment.flag(backend) or any(key in settings for key in AXES):
        replicas = carry_layout(job, workers)
    else:
        replicas = max(1, count_workers(job, workers) // carry_sharding(job, settings))
    micro = settings.whole("per_device_train_batch_size", 8, least=1)
    accumulation = settings.whole("gradient_accumulation_steps", 1, least=1)
    trainer.carry_batch(job, micro, accumulation, replicas)
    if "disable_gradient_checkpointing" in settings:
        job.put("train.recompute", not settings.flag("disable_gradient_checkpointing"))
    trainer.carry_optimizer(job, lr=5e-5, schedule="linear", weight_decay=0, beta2=0.999)
    trainer.carry_cadence(job, evaluates=False, patience="early_stopping_steps")
    common.carry_router(job, "moe_aux_loss_coef")


def _refuse_other_work(settings: Settings) -> None:
    if (stage := settings.choice("stage", "sft")) not in ("sft", "dpo"):
        meaning = f" ({STAGES[stage]})" if stage in STAGES else ""
        raise settings.refusal("stage", f"is {stage[:24]}{meaning}; {common.ONLY_TUNING}")
    for key, work in (("export_dir", "exports"), ("do_predict", "predicts"), ("task", "evaluates")):
        asked = key in settings and truth(settings.peek(key)) is not False
        if asked and not settings.flag("do_train"):
            raise settings.refusal(key, f"is set, so this config {work}; {common.ONLY_TUNING}")
    if not settings.flag("do_train", default=True):
        raise settings.refusal("do_train", f"is false; {common.ONLY_TUNING}")


def _carry_template(job: Job) -> None:
    settings = job.settings
    job.put("data.max_length", settings.whole("cutoff_len", 2048, least=2))
    job.put_if_set("data.system", settings.text("default_system"))
    if settings.flag("mask_history"):
        job.put("data.train_on", "last")
    _carry_thinking(job)
    if "template" in settings:
        settings.lose(
            "template",
            "the model's own chat template is used, with its default system prompt; "
            "`raysft data` shows the result, and model.template changes it",
        )


def _carry_thinking(job: Job) -> None:
    """A `_nothink` template adds no think block, and trains those that the rows have."""
    settings = job.settings
    plain = str(settings.peek("template")).endswith("_nothink")
    strips = not settings.flag("enable_thinking", default=True) and not plain
    if not has_reasoning(job):
        if plain or strips:
            job.put(THINKING, False)
    elif strips:
        raise settings.refusal(
            "enable_thinking",
            "is false, so LLaMA-Factory removes the reasoning that these rows have, and raysft "
            "does not. Remove it from the rows, or set enable_thinking to true to train it",
        )
    else:
        job.put(THINKING, True)
        settings.remark("dataset", "rows have reasoning, so thinking is on and all are trained")
