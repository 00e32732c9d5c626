"""What each Ray Train worker runs: it joins the process group, then takes jobs until sent home."""

import itertools
import os
import platform
import queue
import socket
import threading
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from orchestrator.errors import first_line
from orchestrator.pool.exchange import Failure, GroupShape, Seat
from orchestrator.pool.gauges import Gauges
from trainers.events import WorkerError


class _SharedGpusBackend(Backend):
    # NCCL must see a node's other GPUs to use the links between them.
    share_cuda_visible_devices = True


@dataclass
class SharedGpus(BackendConfig):
    """Not TorchConfig: that listens on every interface, and starts the group before `env` is set."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend


class Outbox:
    """Sends events in order, from a thread, so that no step waits for Ray."""

    def __init__(self, exchange: Any) -> None:
        self._exchange = exchange
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.put = self._queue.put
        threading.Thread(target=self._send, daemon=True).start()

    def _send(self) -> None:
        while True:
            events = [self._queue.get()]
            while not self._queue.empty():
                events.append(self._queue.get())
            ray.get(self._exchange.post.remote(events))


class PauseWatch:
    """Listens from a thread, so that no step waits for Ray."""

    def __init__(self, exchange: Any) -> None:
        self._job = -1
        threading.Thread(target=self._listen, args=[exchange], daemon=True).start()

    def _listen(self, exchange: Any) -> None:
        while True:
            self._job = ray.get(exchange.next_pause.remote(self._job))

    def asked(self, job: int) -> bool:
        return self._job == job


def serve(config: dict[str, Any]) -> None:
    exchange = config["exchange"]
    rank = ray.train.get_context().get_world_rank()
    outbox, pauses = Outbox(exchange), PauseWatch(exchange)
    try:
        ranks = _take_seat(exchange, config["shape"])
        from trainers.worker import Worker

        gauges = Gauges(rank, str(next(iter(ray.get_gpu_ids()), "none")))
        worker = Worker(ranks, gauges.publish)
        for number in itertools.count():
            if (job := ray.get(exchange.job.remote(number))) is None:
                return
            outcome = worker.run(job, outbox.put, partial(pauses.asked, number))
            if rank == 0:
                outbox.put(outcome)
    except Exception as error:
        explained = isinstance(error, WorkerError)
        message = str(error) if explained else f"{type(error).__name__}: {first_line(error)}"
        outbox.put(Failure(rank, message, traceback.format_exc()))
        # Leaving would break the others' collectives, and their errors would hide this one.
        threading.Event().wait()


def _take_seat(exchange: Any, shape: GroupShape) -> Any:
    context = ray.train.get_context()
    rank, node_id = context.get_world_rank(), ray.get_runtime_context().get_node_id()
    local_size = shape.nodes.count(node_id) or 1  # Ray Train tells nodes apart by address alone.
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    gpus = ray.get_gpu_ids()
    threads = max(1, int(node.get("CPU", 1) // (node["GPU"] if gpus else local_size)))
    os.environ["OMP_NUM_THREADS"] = str(shape.threads or threads)
    if not gpus:  # Ray leaves a machine's GPUs in sight of a worker that holds none.
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    os.environ.update(ray.get(exchange.environment.remote()))

    import psutil
    import torch

    from trainers.ranks import Ranks, file_store, join, network_store, open_listener

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    hardware: dict[str, Any] = {
        "host": socket.gethostname(),
        "device": platform.processor() or platform.machine(),
        "gpu": False,
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "threads": torch.get_num_threads(),
    }
    device = torch.device("cpu")
    if gpus and torch.cuda.is_available():
        device = torch.device("cuda", _device_index(str(gpus[0])))
        card = torch.cuda.get_device_properties(device)
        hardware |= {
            "device": card.name,
            "gpu": True,
            "memory_gib": round(card.total_memory / 2**30, 1),
        }

    host = ray.util.get_node_ip_address()
    listener = open_listener(host) if rank == 0 else None
    port = listener.getsockname()[1] if listener else None
    seat = Seat(rank, node_id, host, port, ray.util.get_current_placement_group(), hardware)
    seats = ray.get(exchange.meet.remote(seat))
    check_landing([other.node_id for other in seats], shape)
    ranks = Ranks(rank, context.get_world_size(), local_size, device)
    if all(other.node_id == node_id for other in seats):
        folder = ray.get_runtime_context().get_temp_dir()
        join(ranks, file_store(ranks, f"{folder}/group-{seat.placement_group.id.hex()}"))
    else:
        join(ranks, network_store(ranks, seats[0].host, seats[0].port, listener))
    return ranks


def check_landing(landed: list[str], shape: GroupShape) -> None:
    """`landed` is each rank's node. A split group would train, many times slower, without a word."""
    blocks = [landed[first : first + shape.block] for first in range(0, len(landed), shape.block)]
    in_runs = len(list(itertools.groupby(landed))) == len(set(landed))
    if sorted(landed) != sorted(shape.nodes) or not in_runs or any(len(set(b)) > 1 for b in blocks):
        raise WorkerError(
            f"The workers did not land as planned, in groups of {shape.block} on one node each: "
            f"ranks 0 to {len(landed) - 1} are on {', '.join(node[:8] for node in landed)}."
        )


def _device_index(gpu_id: str) -> int:
    """ROCm reads HIP's variable first, and there Ray shows each worker only its own card."""
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if gpu_id in (visible := os.environ.get(name, "").split(",")):
            return visible.index(gpu_id)
    return 0
