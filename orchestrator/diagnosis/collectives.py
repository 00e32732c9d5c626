"""Runs collectives on workers that cover the cluster's nodes."""

from itertools import groupby
from typing import Any

from orchestrator.errors import InputError, RunFailed
from orchestrator.pool.group import WorkerGroup
from orchestrator.pool.inventory import Inventory, free_gpus, live_nodes, take_inventory
from orchestrator.pool.messages import Assignment, GroupShape
from trainers.job import CollectiveJob

CPU_WORKERS, SHARES = 2, {"GPU": 1, "CPU": 0.01}


def time_collectives(
    labels: dict[str, str],
    env: dict[str, str],
    sizes: list[int],
    rounds: int,
    workers: int | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """On every free GPU, or on the first `workers` of them. Without GPUs, on two processes of each node."""
    up = Inventory(take_inventory().selected(labels).live, [])
    resource = up.training_resource(device)
    nodes = [node["NodeID"] for node in live_nodes(labels) if node["Resources"].get(resource)]
    if resource == "GPU":
        free = free_gpus()
        places = [node for node in nodes for _ in range(free.get(node, 0))][:workers]
        if nodes and not places:
            raise InputError("Collectives need GPUs, and other jobs hold them all.")
    else:
        each = -(-workers // len(nodes)) if workers and nodes else CPU_WORKERS
        places = [node for node in nodes for _ in range(each)][:workers]
    if len(places) < max(2, workers or 0):
        raise InputError(
            f"Collectives need {max(2, workers or 0)} workers, and the nodes that are up give {len(places)}."
        )
    lines: list[dict[str, Any]] = []
    group = WorkerGroup(GroupShape(places, 1, {resource: SHARES[resource]}), env)
    try:
        while not group.has_joined():
            if group.overdue:
                raise RunFailed(
                    f"{len(places)} workers did not start and reach each other. Other jobs may hold "
                    "the GPUs, or a firewall may stand between the nodes."
                )
        job = CollectiveJob(scopes_of([worker.node_id for worker in group.workers]), sizes, rounds)
        group.run(Assignment(job), lambda event: lines.append(event.metrics), lambda: False)
    finally:
        group.release()
        group.has_ended()
    return lines


def scopes_of(nodes: list[str]) -> dict[str, list[int]]:
    """From each rank's node: the fullest node's ranks, one rank of each node, and all."""
    by_node = [list(ranks) for _, ranks in groupby(range(len(nodes)), nodes.__getitem__)]
    scopes = {"node": max(by_node, key=len), "across": [r[0] for r in by_node]}
    if (everyone := list(range(len(nodes)))) not in scopes.values():
        scopes["all"] = everyone
    return {name: ranks for name, ranks in scopes.items() if len(ranks) > 1}
