"""Runs collectives on workers that cover the cluster's nodes."""

from itertools import groupby
from typing import Any

import ray

from orchestrator.errors import InputError, RunFailed
from orchestrator.pool.group import WorkerGroup
from orchestrator.pool.inventory import free_gpus
from orchestrator.pool.messages import Assignment, GroupShape
from trainers.job import CollectiveJob

CPU_WORKERS, CPU_SHARE = 2, 0.01


def live_nodes(labels: dict[str, str]) -> list[dict[str, Any]]:
    nodes = [n for n in ray.nodes() if n["Alive"] and labels.items() <= n["Labels"].items()]
    return sorted(nodes, key=lambda node: node["NodeManagerAddress"])


def time_collectives(
    labels: dict[str, str],
    env: dict[str, str],
    sizes: list[int],
    rounds: int,
    workers: int | None = None,
) -> list[dict[str, Any]]:
    """On every free GPU, or on the first `workers` of them. Without GPUs, on two processes of each node."""
    nodes = live_nodes(labels)
    free = free_gpus()
    gpus = [node["NodeID"] for node in nodes for _ in range(free.get(node["NodeID"], 0))]
    if not gpus and any(node["Resources"].get("GPU") for node in nodes):
        raise InputError("Collectives need GPUs, and other jobs hold them all.")
    cpus = [node["NodeID"] for node in nodes if node["Resources"].get("CPU")]
    each = -(-workers // len(cpus)) if workers and cpus else CPU_WORKERS
    seats = (gpus or [node for node in cpus for _ in range(each)])[:workers]
    if len(seats) < max(2, workers or 0):
        raise InputError(
            f"Collectives need {max(2, workers or 0)} workers, and the nodes that are up give {len(seats)}."
        )
    lines: list[dict[str, Any]] = []
    group = WorkerGroup(GroupShape(seats, 1, {"GPU": 1} if gpus else {"CPU": CPU_SHARE}), env)
    try:
        while not group.is_seated():
            if group.overdue:
                raise RunFailed(
                    f"{len(seats)} workers did not start and reach each other. Other jobs may hold "
                    "the GPUs, or a firewall may stand between the nodes."
                )
        job = CollectiveJob(scopes_of([seat.node_id for seat in group.seats]), sizes, rounds)
        group.run(Assignment(job), lambda event: lines.append(event.metrics), lambda: False)
    finally:
        group.release()
        group.wait_for_end()
    return lines


def scopes_of(nodes: list[str]) -> dict[str, list[int]]:
    """From each rank's node: the fullest node's ranks, one rank of each node, and all."""
    by_node = [list(ranks) for _, ranks in groupby(range(len(nodes)), nodes.__getitem__)]
    scopes = {"node": max(by_node, key=len), "across": [r[0] for r in by_node]}
    if (everyone := list(range(len(nodes)))) not in scopes.values():
        scopes["all"] = everyone
    return {name: ranks for name, ranks in scopes.items() if len(ranks) > 1}
