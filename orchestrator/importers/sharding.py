"""DeepSpeed and FSDP, wherever they were asked for: a JSON, a preset, a flag or Accelerate's config."""

import re
from typing import Any

from orchestrator.config import deepspeed_json
from orchestrator.config.yaml_text import typed
from orchestrator.files.text import read_small_json
from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings, truth

SWIFT_PRESET = re.compile(r"zero([01])|zero([23])(_offload)?")
# They tune speed and memory, and go to DeepSpeed as they are.
TUNING = re.compile(r"(zero_optimization|fp16|aio)\.[\w.]+|communication_data_type")
NO_EFFECT = re.compile(
    r"steps_per_print|wall_clock_breakdown|zero_allow_untested_optimizer|zero_force_ds_cpu_optimizer"
    r"|.*gather_(16bit|fp16)_weights_on_model_save|scheduler\.params\.warmup_min_lr"
    r"|(activation_checkpointing|flops_profiler|tensorboard|wandb|comet|csv_monitor)\..*"
)
FSDP_HOW = ("sharding_strategy", "reshard_after_forward", "offload_params")


def carry_sharding(job: Job, settings: Settings, deepspeed: str = "deepspeed") -> int:
    """Gives the number of processes that worked on the same rows."""
    launch, sharers = job.launch, 1
    kind = launch.choice("distributed_type")
    if deepspeed in settings:
        sharers = _carry_deepspeed(job, settings, deepspeed)
    elif kind == "deepspeed" or launch.flag("use_deepspeed"):
        inner = launch.section("deepspeed_config") if "deepspeed_config" in launch else launch
        if "deepspeed_config_file" in inner:
            sharers = _carry_deepspeed(job, inner, "deepspeed_config_file")
        else:
            devices = inner.choice("offload_optimizer_device"), inner.choice("offload_param_device")
            nvme = inner.text("offload_optimizer_nvme_path") or inner.text(
                "offload_param_nvme_path"
            )
            put_zero(job, inner.whole("zero_stage", 2), *devices, nvme)
    elif kind == "fsdp" or launch.flag("use_fsdp"):
        inner = launch.section("fsdp_config") if "fsdp_config" in launch else launch
        how = {key: inner.choice(f"fsdp_{key}") for key in FSDP_HOW}
        put_fsdp(job, inner, "fsdp_offload_params", " ".join(how.values()), how["offload_params"])
    elif (fsdp := settings.value("fsdp")) and truth(fsdp) is not False:
        words = str(fsdp).lower()
        if words.endswith(".json"):
            content = read_small_json(job.paths.require(settings, "fsdp", str(fsdp)))
            words = str(content.get("fsdp") if isinstance(content, dict) else "").lower()
        put_fsdp(job, settings, "fsdp", words, "offload" in words)
    keep_nf4_off_zero3(job, settings, deepspeed)
    return sharers


def keep_nf4_off_zero3(job: Job, settings: Settings, key: str) -> None:
    if job.get("parallel.zero") == 3 and job.get("model.quantize"):
        settings.lose(key, "ZeRO-3 cannot shard nf4 weights here, so FSDP2 stands in")
        job.put("parallel", {"engine": "fsdp", "workers": job.get("parallel.workers")})


def put_fsdp(job: Job, settings: Settings, key: str, strategy: str, offload: Any) -> None:
    if "no_shard" not in strategy:
        job.put("parallel.engine", "fsdp")
    job.put_if_set("parallel.hybrid", "hybrid" in strategy)
    if truth(offload):
        settings.lose(
            key, "raysft's FSDP does not offload; parallel.offload_parameters does, on ZeRO-3"
        )


def put_zero(job: Job, stage: int, optimizer: str, parameters: str, nvme_path: str) -> None:
    if stage == 0:  # That is plain data parallelism.
        return
    job.put("parallel.engine", "deepspeed")
    job.put("parallel.zero", stage)
    # Below stage 3, DeepSpeed ignores `offload_param`.
    devices = {"optimizer": optimizer, "parameters": parameters if stage == 3 else ""}
    for part, device in devices.items():
        if device not in ("", "none"):
            job.put(f"parallel.offload_{part}", device)
    if "nvme" in devices.values() and nvme_path:
        job.put("parallel.nvme_path", nvme_path)


def _carry_deepspeed(job: Job, settings: Settings, key: str) -> int:
    given = settings.value(key)
    if isinstance(given, dict) or str(given).lstrip().startswith("{"):
        content, source = settings.mapping(key), settings.where(key)
    elif preset := SWIFT_PRESET.fullmatch(name := settings.text(key)):
        device = "cpu" if preset[3] else ""
        put_zero(job, int(preset[1] or preset[2]), device, device, "")
        return 1
    else:
        path = job.paths.require(settings, key, name)
        content, source = read_small_json(path), path.name
    if not isinstance(content, dict):
        raise settings.refusal(key, "should name a JSON file that holds keys and values")
    options = settings.beside(source, "deepspeed.", deepspeed_json.without_auto(content))
    stage, optimizer, parameters, *nvme = deepspeed_json.ADOPTED
    devices = options.choice(optimizer), options.choice(parameters)
    put_zero(job, options.whole(stage), *devices, max(options.text(path) for path in nvme))
    sharers = options.whole("tensor_parallel.autotp_size", 1) or 1
    if sharers > 1:
        options.lose(
            "tensor_parallel.autotp_size", "raysft has tensor parallelism on Megatron only"
        )
    job.deepspeed = options
    return sharers


def carry_deepspeed_options(job: Job) -> None:
    """Last, as the JSON's own batch sizes and optimizer are held against the finished config."""
    if (options := job.deepspeed) is None:
        return
    for key, dtype in deepspeed_json.PRECISIONS.items():
        if options.flag(key) and job.get("model.dtype") is None:
            job.put("model.dtype", dtype)
    if options.choice("optimizer.type", "adamw") not in ("adamw", "adam"):
        options.lose("optimizer.type", "raysft trains with AdamW")
    if "scheduler.type" in options:
        # It takes the place of the Trainer's schedule.
        theirs = options.text("scheduler.type")
        schedule = deepspeed_json.SCHEDULES.get(theirs, job.get("train.schedule"))
        job.put("train.schedule", schedule)
        options.lose("scheduler.type", f"{schedule}, after a linear warm-up, stands in")
    rows = job.get("train.micro_batch") * job.get("parallel.workers")
    ours = {theirs: job.get(key) for theirs, key in deepspeed_json.MIRRORED.items()}
    ours["gradient_accumulation_steps"] = job.get("train.global_batch") / rows
    ours["optimizer.params.eps"] = job.get("train.eps") or 1e-8
    for _, key in options.unread():
        value = typed(options.peek(key))
        if key in ours and options.value(key) is not None and value != ours[key]:
            options.lose(key, "differs from the training arguments, which are the ones taken")
        elif NO_EFFECT.fullmatch(key) or (TUNING.fullmatch(key) and not _in_use(job, key)):
            options.skip(key)
        elif TUNING.fullmatch(key):
            job.put(f"parallel.deepspeed.{key}", typed(options.value(key)))


def _in_use(job: Job, key: str) -> bool:
    needs = {
        "fp16.": job.get("model.dtype") == "float16",
        "zero_optimization.offload_optimizer.": job.get("parallel.offload_optimizer"),
        "zero_optimization.offload_param.": job.get("parallel.offload_parameters"),
    }
    wanted = all(met for prefix, met in needs.items() if key.startswith(prefix))
    return wanted and job.get("parallel.engine") == "deepspeed"
