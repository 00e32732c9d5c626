"""A worker's first acts: it sets its environment, says where it landed, and joins the others."""

import itertools
import os
import platform
import socket
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train

from orchestrator.pool.messages import GroupShape, WorkerInfo
from trainers.distributed import transport
from trainers.events import WorkerError


def join_group(exchange: Any, shape: GroupShape) -> tuple[Any, list[WorkerInfo]]:
    """This worker's `Ranks`, and where each worker is."""
    rank, runtime = ray.train.get_context().get_world_rank(), ray.get_runtime_context()
    node_id, gpus = runtime.get_node_id(), ray.get_gpu_ids()
    local_size = shape.nodes.count(node_id) or 1  # Ray Train tells nodes apart by address alone.
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    threads = max(1, int(node.get("CPU", 1) // (node["GPU"] if gpus else local_size)))
    os.environ["OMP_NUM_THREADS"] = str(shape.threads or threads)
    if not gpus:  # Ray leaves a machine's GPUs in sight of a worker that holds none.
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    os.environ.update(ray.get(exchange.arrive.remote()))

    import torch

    from trainers.distributed.ranks import Ranks, file_store, join, network_store, open_listener

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    hardware: dict[str, Any] = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "device": platform.processor() or platform.machine(),
        "gpu": False,
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "threads": torch.get_num_threads(),
    }
    device = torch.device("cpu")
    if gpus and torch.cuda.is_available():
        device = torch.device("cuda", _device_index(str(gpus[0])))
        card = torch.cuda.get_device_properties(device)
        memory = round(card.total_memory / 2**30, 1)
        hardware |= {"device": card.name, "gpu": True, "memory_gib": memory}

    host = ray.util.get_node_ip_address()
    listener = open_listener(host) if rank == 0 else None
    port = listener.getsockname()[1] if listener else None
    group = ray.util.get_current_placement_group()
    stem = f"{runtime.get_temp_dir()}/group-{group.id.hex()}"
    mine = WorkerInfo(rank, node_id, host, port, stem, group, hardware)
    workers = ray.get(exchange.meet.remote(mine))
    check_landing([other.node_id for other in workers], shape)
    if interface := interface_of(host):
        # gloo would go by the host's name, which often resolves to loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    ranks = Ranks(rank, shape.workers, local_size, device)
    if hardware["gpu"]:
        transport.log_choices(Path(f"{stem}-nccl-{rank}.log"))
    if len(set(shape.nodes)) == 1 or all(other.host.startswith("127.") for other in workers):
        join(ranks, file_store(ranks, workers[0].store_file))
    else:
        join(ranks, network_store(ranks, workers[0].host, workers[0].port, listener))
    return ranks, workers


def check_landing(landed: list[str], shape: GroupShape) -> None:
    """`landed` is each rank's node. A split group would train, many times slower, without a word."""
    blocks = [landed[first : first + shape.block] for first in range(0, len(landed), shape.block)]
    in_runs = len(list(itertools.groupby(landed))) == len(set(landed))
    if sorted(landed) != sorted(shape.nodes) or not in_runs or any(len(set(b)) > 1 for b in blocks):
        raise WorkerError(
            f"The workers did not land as planned, in groups of {shape.block} on one node each: "
            f"ranks 0 to {len(landed) - 1} are on {', '.join(node[:8] for node in landed)}."
        )


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)


def _device_index(gpu_id: str) -> int:
    """ROCm reads HIP's variable first, and there Ray shows each worker only its own card."""
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if gpu_id in (visible := os.environ.get(name, "").split(",")):
            return visible.index(gpu_id)
    return 0
