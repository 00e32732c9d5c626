"""Megatron's layout and speed settings, which both tools spell as Megatron does."""

import math

from orchestrator.config.yaml_text import typed
from orchestrator.importers.job import Job
from orchestrator.importers.workers import count_workers
from trainers.megatron.arguments import FUSED_TARGETS

AXES = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "etp",
    "context_parallel_size": "cp",
}
# `parallel.megatron` hands these on.
SPEED = (
    "attention_backend", "apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion",
    "cross_entropy_fusion_impl", "cross_entropy_loss_fusion", "gradient_accumulation_fusion",
    "masked_softmax_fusion", "moe_permute_fusion", "moe_shared_expert_overlap", "moe_enable_deepep",
    "moe_token_dispatcher_type", "moe_layer_recompute", "overlap_grad_reduce", "overlap_p2p_comm",
    "overlap_param_gather", "tp_comm_overlap", "manual_gc", "manual_gc_steps",
    "recompute_granularity", "recompute_method", "recompute_num_layers",
)  # fmt: skip


def carry_layout(job: Job, workers: int | None) -> int:
    """Gives the data-parallel size."""
    settings = job.settings
    size = {ours: settings.whole(theirs, 1, least=1) for theirs, ours in AXES.items()}
    job.put("parallel.engine", "megatron")
    dense = size["tp"] * size["cp"]
    count = count_workers(job, workers, size["pp"] * math.lcm(dense, size["etp"] * size["ep"]))
    if size.pop("cp") > 1:
        settings.lose("context_parallel_size", "raysft does not split a row among GPUs")
    for axis, ranks in size.items():
        if ranks > 1:
            job.put(f"parallel.{axis}", ranks)
    job.put_if_set("parallel.layout", settings.text("pipeline_model_parallel_layout"))
    job.put_if_set("parallel.interleave", settings.whole("virtual_pipeline_model_parallel_size"))
    job.put_if_set("parallel.mtp", settings.whole("mtp_num_layers"))
    _carry_speed(job)
    _fit_model(job)
    return max(1, count // (dense * size["pp"]))


def _carry_speed(job: Job) -> None:
    settings = job.settings
    options = {key: typed(settings.value(key)) for key in SPEED if key in settings}
    if modules := settings.names("recompute_modules"):
        options["recompute_modules"] = modules
    granularity = options.get("recompute_granularity")
    if granularity in ("full", "none"):
        job.put("train.recompute", granularity == "full")
    each_layer = {"recompute_method": "uniform", "recompute_num_layers": 1}
    if granularity == "none" or (granularity == "full" and each_layer.items() <= options.items()):
        for key in ("recompute_granularity", *each_layer):
            options.pop(key, None)
    job.put_if_set("parallel.megatron", options)


def _fit_model(job: Job) -> None:
    settings = job.settings
    if job.get("model.dtype") == "float16":
        settings.lose(settings.spelling("fp16", "torch_dtype"), "raysft's Megatron has no float16")
        job.put("model.dtype", "auto")
    if job.get("lora") is None:
        return
    fused = job.get("lora.targets")
    job.put("lora.targets", [part for name in fused for part in FUSED_TARGETS.get(name, (name,))])
    if job.config["lora"].pop("modules_to_save", None):
        key = settings.spelling("modules_to_save", "additional_target")
        settings.lose(key, "raysft does this on FSDP and DeepSpeed, but not on Megatron")
