"""How many processes the job ran on. Both tools multiply the batch by it."""

import re

from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
RANGE = re.compile(r"(?:list\()?(?:range\((?:(\d{1,6}),)?)?(\d{1,6})\){0,2}")
Count = tuple[int, str]


def count_workers(job: Job, given: int | None, fewest: int = 1) -> int:
    """The input's own count, else the one that was given, else the fewest that can run it."""
    remarks = job.settings.notes.remarks
    if found := _from_ray(job) or _from_launch(job, given):
        workers, origin = found
        unused = f"; --workers {given} is not used" if given not in (None, workers) else ""
        remarks.append(f"Workers: {workers}, from {origin}{unused}.")
    elif not (workers := given or 0):
        workers = fewest
        remarks.append(
            f"Workers: {workers} is assumed, as the input does not give the number of GPUs. "
            "If it ran on more, import again with --workers N: the global batch may depend on it."
        )
    job.put("parallel.workers", workers)
    return workers


def _from_ray(job: Job) -> Count | None:
    settings = job.settings
    if "ray_num_workers" in settings:
        return settings.whole("ray_num_workers", least=1), "ray_num_workers"
    if "device_groups" in settings and settings.flag("use_ray"):
        # A group's ranks may be Python, which ms-swift evaluates.
        groups = [g for g in settings.mapping("device_groups").values() if isinstance(g, dict)]
        ranks = groups[0].get("ranks") if len(groups) == 1 else None
        if count := _count_ranks(ranks):
            return count, "device_groups"
        settings.lose("device_groups", "its ranks are not a number, a list or a plain range")
    return None


def _count_ranks(ranks: object) -> int:
    if isinstance(ranks, list):
        return len(ranks)
    found = RANGE.fullmatch(str(ranks).replace(" ", ""))
    return max(0, int(found[2]) - int(found[1] or 0)) if found else 0


def _from_launch(job: Job, given: int | None) -> Count | None:
    launch, environment = job.launch, job.environment
    if total := _count(launch, "num_processes") or _count(job.settings, "num_processes"):
        return total
    stated, each_key, nodes_key = {
        None: (environment, "NPROC_PER_NODE", "NNODES"),
        "torchrun": (launch, "nproc_per_node", "nnodes"),
        "accelerate": (launch, "num_processes", "num_machines"),
        "deepspeed": (launch, "num_gpus", "num_nodes"),
    }[job.launcher]
    each, nodes = _count(stated, each_key), _count(stated, nodes_key)
    if (nodes_key in stated and not nodes) or "hostfile" in launch:
        return None
    if launch.is_known("include"):  # node1:0,1@node2:0,1
        hosts = launch.text("include").split("@")
        listed = all(":" in host for host in hosts)
        return (sum(host.count(",") + 1 for host in hosts), "--include") if listed else None
    visible = _visible(environment)
    by_device = job.tool.startswith(("LLaMA", "Axolotl")) or job.launcher is not None
    if job.launcher == "torchrun" and each_key not in launch:
        each = 1, "torchrun's default"
    elif each_key not in stated or str(stated.peek(each_key)) in ("auto", "gpu"):
        each = visible if by_device or each_key in stated else None
        if each is None and visible and not (given and visible[0] > 1):
            each = 1, f"{visible[1]} without NPROC_PER_NODE"
            if visible[0] > 1:
                environment.lose(
                    visible[1],
                    f"one process spread the model over {visible[0]} GPUs. If it does not fit "
                    f"one, train with parallel.engine=fsdp parallel.workers={visible[0]}",
                )
    if each and nodes and nodes[0] > 1:
        return each[0] * nodes[0], f"{each[1]} x {nodes[1]}"
    return each


def _count(settings: Settings, key: str) -> Count | None:
    if key not in settings or str(settings.peek(key)) in ("auto", "gpu"):
        return None
    if not settings.is_known(key) or ":" in settings.text(key):
        settings.lose(key, "the number is decided only as the job starts")
        return None
    return settings.whole(key, least=1), key


def _visible(environment: Settings) -> Count | None:
    key = environment.spelling(*VISIBLE_DEVICES)
    devices = environment.names(key) if environment.is_known(key) else []
    return (len(devices), key) if devices else None
