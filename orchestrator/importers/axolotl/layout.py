"""Axolotl's keys for DeepSpeed, FSDP and the axes of its mesh."""

import math
import re

from orchestrator.importers.job import Job
from orchestrator.importers.settings import truth
from orchestrator.importers.sharding import carry_sharding, keep_nf4_off_zero3, put_fsdp, put_zero
from orchestrator.importers.workers import count_workers

# The files that `axolotl fetch deepspeed_configs` brings.
PRESET = re.compile(
    r"(?:.*/)?deepspeed_configs/zero([123])(?:_\w+?)??(?:_cpuoffload_(all|params))?\.json"
)
AXES = (
    "dp_shard_size",
    "dp_replicate_size",
    "expert_parallel_size",
    "context_parallel_size",
    "tensor_parallel_size",
)


def carry_layout(job: Job, workers: int | None) -> int:
    """Gives the number of workers that had rows of their own."""
    settings = job.settings
    sizes = [settings.whole(key, 1, least=1) for key in AXES]
    shards, copies, ep, cp, tp = sizes
    count = count_workers(job, workers, fewest=math.prod(sizes))
    preset = PRESET.fullmatch(str(settings.peek("deepspeed")))
    if preset and not job.paths.find(settings.text("deepspeed")):
        optimizer, parameters = "cpu" * (preset[2] == "all"), "cpu" * bool(preset[2])
        put_zero(job, int(preset[1]), optimizer, parameters, "")
        settings.remark("deepspeed", "the file is not here, so it is read by its name")
    elif "fsdp_config" in settings and "deepspeed" not in settings:
        given = {
            key.removeprefix("fsdp_"): value
            for key, value in settings.mapping("fsdp_config").items()
        }
        how = f"{settings.value('fsdp')} {given.get('sharding_strategy')}".lower()
        put_fsdp(job, settings, "fsdp_config", how, truth(given.get("offload_params")))
    else:
        carry_sharding(job, settings)
    if tp > 1:
        settings.lose(
            "tensor_parallel_size",
            "raysft has tensor parallelism on Megatron only; FSDP2 stands in",
        )
    if shards * ep * cp * tp > 1 and job.get("parallel.engine") != "fsdp":
        if job.get("parallel.engine"):
            settings.lose("deepspeed", "raysft divides rows and experts on FSDP2, which stands in")
        job.put("parallel", {"engine": "fsdp", "workers": count})
    for key, size in (("ep", ep), ("cp", cp)):
        job.put_if_set(f"parallel.{key}", size * (size > 1))
    job.put_if_set("parallel.hybrid", copies > 1 and job.get("parallel.engine") == "fsdp")
    keep_nf4_off_zero3(job, settings, "deepspeed")
    return max(1, count // (cp * tp))
