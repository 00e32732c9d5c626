"""Recognises running out of memory, and says what to try."""

import torch

from trainers.job import AnswerJob, Job
from trainers.memory_use import capacity_bytes, peak_bytes

GIB = 2**30
HOST_MESSAGES = ("can't allocate memory", "Cannot allocate memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(m in str(error) for m in HOST_MESSAGES)
    )


def explain(error: BaseException, job: Job, device: torch.device, doing: str) -> str:
    said = " ".join(str(error).split(". ")[:2]).strip() or type(error).__name__
    steps = "".join(f"\n  {n}. {remedy}" for n, remedy in enumerate(remedies(job), 1))
    return (
        f"Out of memory on {device} while {doing}: the peak was {peak_bytes(device) / GIB:.1f} GiB "
        f"of {capacity_bytes(device) / GIB:.1f} GiB ({said}). Try, in this order:{steps}"
    )


def remedies(job: Job) -> list[str]:
    """Those that this job has not used up."""
    sharded = job.engine.name == "fsdp" or job.engine.zero == 3
    sharding = (
        "more workers to share the model: parallel.workers"
        if sharded
        else "shard the model: parallel.engine=fsdp, with parallel.workers of 2 or more"
    )
    if job.engine.megatron:
        sharding = "a wider layout: `raysft plan` lists those that fit"
    if isinstance(job, AnswerJob):
        return [f"fewer prompts at once: blind_test.batch (now {job.batch})", sharding]
    qlora = "QLoRA: model.quantize=nf4" + ("" if job.lora else ", with a `lora` section")
    candidates = [
        (True, "shorter rows: a lower data.max_length"),
        (job.micro_batch.sequences != 1, "one row at a time: train.micro_batch=1"),
        (not job.recompute, "recompute activations: train.recompute=true"),
        (job.model.quantize is None and not job.engine.megatron, qlora),
        (True, sharding),
    ]
    return [remedy for applies, remedy in candidates if applies]
