"""Times collectives within a node and across nodes."""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from trainers.distributed.ranks import Ranks
from trainers.distributed.transport import chosen_transports, log_length
from trainers.events import Measured, Outcome, Report, WorkerError
from trainers.job import CollectiveJob

WARM_UPS = 2
# What one rank's link carries, as a multiple of size x (n - 1) / n. These are nccl-tests' factors.
BUS_FACTORS = {"all_reduce": 2, "all_to_all": 1}


def transports(ranks: Ranks, after: int = 0) -> list[str]:
    """Of all ranks. The first collective is what makes NCCL connect."""
    if ranks.device.type == "cpu":
        return ["gloo"] if ranks.size > 1 else []
    ranks.any(False)
    return sorted({name for names in ranks.gather(chosen_transports(after)) for name in names})


def measure_collectives(job: CollectiveJob, ranks: Ranks, report: Report) -> Outcome:
    for scope, members in job.scopes.items():
        logged = log_length()
        group, lines = dist.new_group(members), []
        if ranks.rank in members:
            lines = [
                _measure(name, size, group, ranks.device, job.rounds)
                for name in BUS_FACTORS
                for size in job.sizes
            ]
        used = transports(ranks, logged)
        for line in ranks.gather(lines)[members[0]]:
            if ranks.rank == 0:
                report(
                    Measured({"scope": scope, "ranks": len(members), "transports": used, **line})
                )
    return Outcome("completed")


def _measure(name: str, size: int, group: Any, device: torch.device, rounds: int) -> dict[str, Any]:
    count, place = group.size(), group.rank()
    sent = torch.empty(max(1, size // 4 // count) * count, device=device)
    received, seconds = torch.empty_like(sent), []
    for _ in range(WARM_UPS + rounds):
        sent.fill_(place)
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        _wait_for(device)
        started = time.perf_counter()
        if name == "all_reduce":
            dist.all_reduce(sent, group=group)
        else:
            dist.all_to_all_single(received, sent, group=group)
        _wait_for(device)
        seconds.append(time.perf_counter() - started)
    places = torch.arange(count, device=device)
    arrived, expected = (
        (sent, places.sum()) if name == "all_reduce" else (received, places[:, None])
    )
    if not (arrived.view(count, -1) == expected).all():
        raise WorkerError(f"{name} of {sent.nbytes:,} bytes delivered wrong values.")
    slowest = torch.tensor(seconds[WARM_UPS:], device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group=group)
    median = statistics.median(slowest.tolist())
    carried = sent.nbytes * BUS_FACTORS[name] * (count - 1) / count
    return {
        "collective": name,
        "bytes": sent.nbytes,
        "seconds": median,
        "bus_bytes_per_second": carried / median,
    }


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
