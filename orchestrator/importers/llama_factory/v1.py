"""The configs of LLaMA-Factory's rewritten trainer (`USE_V1=1`), which share few keys with the old."""

from typing import Any

from orchestrator.files.text import read_small_text
from orchestrator.importers import common, trainer
from orchestrator.importers.files import local, looks_like_a_path
from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings
from orchestrator.importers.sharding import carry_sharding
from orchestrator.importers.workers import count_workers

TORCH_WEIGHT_DECAY = 0.01


def carry_v1(job: Job, workers: int | None) -> None:
    settings = job.settings
    if settings.choice("model_class", "llm") != "llm":
        raise settings.refusal("model_class", f"is not llm; {common.ONLY_TUNING}")
    if settings.spelling("pref_loss", "pref_beta") in settings:
        common.carry_preference_loss(job)
    common.carry_model(job, "model")
    job.put("model.dtype", "bfloat16" if settings.flag("bf16", default=True) else "float32")
    peft = settings.section("peft_config")
    if common.trains_lora(job, peft, "name", "full"):
        job.put("lora.rank", peft.whole("r", 8, least=1))
        job.put("lora.alpha", peft.number("lora_alpha", 16))
        job.put("lora.dropout", peft.number("lora_dropout", 0.05))
        common.carry_targets(job, peft, "target_modules", "modules_to_save")
    quantization = settings.section("quant_config")
    common.carry_quantization(job, quantization, "quantization_bit", "name", "quantization_type")
    for split, key in (("train", "train_dataset"), ("validation", "eval_dataset")):
        common.add_sources(job, split, _sources(job, key))
    common.carry_hold_out(job, "val_size")
    job.put("data.max_length", settings.whole("cutoff_len", 2048, least=2))
    trainer.carry_length(job)
    _carry_batch(job, workers)
    if "enable_activation_checkpointing" in settings:
        job.put("train.recompute", settings.flag("enable_activation_checkpointing"))
    trainer.carry_optimizer(job, 1e-4, "constant", TORCH_WEIGHT_DECAY, beta2=0.999)
    trainer.carry_cadence(job, evaluates=False, patience="early_stopping_steps")


def _carry_batch(job: Job, workers: int | None) -> None:
    settings, sharding = job.settings, job.settings.section("dist_config")
    count = count_workers(job, workers)
    if (backend := sharding.choice("name")) == "deepspeed":
        carry_sharding(job, sharding, "config_file")
    elif backend.startswith("fsdp"):
        job.put("parallel.engine", "fsdp")
    if (sharers := settings.whole("cp_size", 1, least=1)) > 1:
        settings.lose("cp_size", "raysft does not split a row among GPUs")
    replicas = settings.whole("dp_size") or max(1, count // sharers)
    micro = settings.whole("micro_batch_size", 1, least=1)
    if rows := settings.whole("global_batch_size"):
        job.put("train.global_batch", rows)
        job.put("train.micro_batch", micro)
    else:
        trainer.carry_batch(job, micro, 1, replicas)


def _sources(job: Job, key: str) -> list[dict[str, Any]]:
    settings = job.settings
    if not (given := local(settings, key, settings.text(key))):
        return []
    if not given.endswith(".yaml"):
        on_disk = job.paths.find(given) or looks_like_a_path(given)
        return [{"path": job.paths.expect(settings, key, given)} if on_disk else {"hub": given}]
    path = job.paths.require(settings, key, given)
    listed = settings.beside(path.name)
    names = listed.add_file(read_small_text(path), path.name)
    return [_source(job, listed.section(name)) for name in names]


def _source(job: Job, entry: Settings) -> dict[str, Any]:
    converter, path = entry.choice("converter"), local(entry, "path", entry.text("path"))
    if converter == "pair" and not job.get("train.objective"):
        raise entry.refusal("converter", "marks preference data, and needs a pref_loss")
    if not path:
        raise entry.refusal("path", "is missing")
    source: dict[str, Any] = {"hub": path, "split": entry.text("split", "train")}
    if entry.choice("source", "hf_hub") != "hf_hub":
        source = {"path": job.paths.expect(entry, "path", path)}
    if rows := entry.whole("size"):
        source["rows"] = rows
        entry.remark("size", "raysft takes the first rows, not a sample, and repeats none")
    return source | ({"format": converter} if converter in ("alpaca", "sharegpt") else {})
