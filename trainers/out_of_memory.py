"""Recognises running out of memory, and says what to try."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainers.events import Activity, OutOfMemory
from trainers.job import AnswerJob, TrainJob
from trainers.memory_use import capacity_bytes, peak_bytes

GIB = 2**30
# Only torch's own allocator raises a kind of its own. The host, the driver, NCCL, Triton, cuBLAS
# and cuDNN allocate beside it, and are often the first to find the card full.
SIGNS = re.compile(
    r"can't allocate memory|Cannot allocate memory|bad_alloc|\b(?i:cuda|hip)\b.*out of memory"
    r"|_STATUS_\w*ALLOC(ATION)?_FAILED|Failed to CUDA (calloc|malloc)"
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(SIGNS.search(str(error)))
    )


@contextmanager
def explained(job: TrainJob | AnswerJob, device: torch.device, doing: Activity) -> Iterator[None]:
    """Turns a failed allocation into `OutOfMemory`. Where these are nested, the innermost speaks."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(explain(error, job, device, doing), doing) from error
        raise


def explain(
    error: BaseException, job: TrainJob | AnswerJob, device: torch.device, doing: str
) -> str:
    said = " ".join(str(error).strip().partition("\n")[0].split(". ")[:2]) or type(error).__name__
    steps = "".join(f"\n  {n}. {remedy}" for n, remedy in enumerate(remedies(job), 1))
    return (
        f"Out of memory on {device} while {doing}: the peak was {peak_bytes(device) / GIB:.1f} GiB "
        f"of {capacity_bytes(device) / GIB:.1f} GiB ({said}). Try, in this order:{steps}"
    )


def remedies(job: TrainJob | AnswerJob) -> list[str]:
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
        return [
            *[f"fewer prompts at once: blind_test.batch=auto (now {job.batch})"] * (job.batch > 1),
            "more workers to spread the layers over: blind_test.workers",
            f"shorter answers: blind_test.max_new_tokens (now {job.max_new_tokens})",
        ]
    qlora = "QLoRA: model.quantize=nf4" + ("" if job.lora else ", with a `lora` section")
    on_experts = bool(job.lora and job.lora.expert_parameters)
    whole_factors = on_experts and job.engine.name == "fsdp" and job.engine.ep == 1
    candidates = [
        (True, "shorter rows: a lower data.max_length"),
        (job.micro_batch.sequences != 1, "one row at a time: train.micro_batch=1"),
        (not job.recompute, "recompute activations: train.recompute=true"),
        (job.model.quantize is None and not job.engine.megatron, qlora),
        (whole_factors, "divide the experts and their adapters among the workers: parallel.ep"),
        (True, sharding),
    ]
    return [remedy for applies, remedy in candidates if applies]
