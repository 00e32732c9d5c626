"""Finds the nodes for a layout, so that groups which talk the most share one.

Ray Train takes no placement group of ours, and its own packing splits expert groups. So a group with
one bundle for each block of ranks finds the nodes, and Train's workers are then pinned to them.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator import events
from orchestrator.config.schema import ParallelSection
from orchestrator.errors import InputError, RunFailed
from orchestrator.planning.checks import check_nodes
from orchestrator.planning.cluster_file import ACCELERATOR_LABEL, NodeKind
from orchestrator.planning.layout import Layout
from orchestrator.pool.inventory import Inventory

FIRST_NOTICE_SECONDS, NOTICE_SECONDS = 5, 60
Wanted = Callable[[], int]
"""How many more groups of this shape the caller could use just now."""


class Unwanted(Exception):
    """The workers stopped being wanted before they were in place."""


@dataclass(frozen=True)
class Request:
    workers: int
    block: int
    """Ranks that must share a node."""
    resource: str
    amount: float
    """For each worker."""
    labels: dict[str, str]

    def describe(self) -> str:
        unit = "GPU" if self.resource == "GPU" else "CPU worker"
        together = f", in groups of {self.block} on one node" if self.block > 1 else ""
        labels = "".join(f", labelled {key}={value}" for key, value in self.labels.items())
        return f"{self.workers} {unit}{'s' * (self.workers > 1)}{together}{labels}"


def selected_labels(parallel: ParallelSection) -> dict[str, str]:
    card = {ACCELERATOR_LABEL: parallel.accelerator} if parallel.accelerator else {}
    return parallel.labels | card


def make_request(
    layout: Layout, parallel: ParallelSection, everything: Inventory, groups: int = 1
) -> Request:
    """Refuses a shape that this cluster can never supply. CPUs are shared out among `groups`."""
    labels = selected_labels(parallel)
    inventory = everything.selected(labels)
    resource = everything.training_resource(parallel.device)
    kinds = [kind for kind in inventory.kinds if kind.resources.get(resource) and kind.count]
    if inventory.unknown_growth and not kinds:
        block = layout.block(layout.world if math.lcm(layout.ep, layout.cp) <= 8 else 8)
        return Request(layout.world, block, resource, 1, labels)
    if not kinds:
        remedy = "Set parallel.device=auto."
        if labels:
            found = (label for kind in everything.kinds for label in kind.labels.items())
            known = {f"{key}={value}" for key, value in found if key in labels}
            having = ", ".join(sorted(known)) or "no such label"
            remedy = f"The nodes have {having}. Change parallel.labels or parallel.accelerator."
        wanted = Request(layout.world, 1, resource, 1, labels).describe()
        raise InputError(f"The cluster has no node for {wanted}. {remedy}")

    def request(amount: float) -> Request:
        largest = max(_capacity(kind, resource, amount) for kind in kinds)
        return Request(layout.world, layout.block(largest), resource, amount, labels)

    if resource == "CPU":
        # More workers than cores is allowed: the largest share of a core with which all fit.
        whole = layout.block(layout.world)
        # One group leaves cores unclaimed. Several claim them all, or they would crowd on one node.
        cores = 1 if groups == 1 else max(kind.resources["CPU"] for kind in kinds)
        everyone = layout.world * groups
        shares = [_share(cores / sharers) for sharers in range(1, math.ceil(cores * everyone) + 1)]
        for candidate in map(request, shares):
            if candidate.block == whole and _supply(inventory, candidate) >= everyone:
                return candidate
        return request(shares[-1])
    chosen = request(1)
    check_nodes(layout, max(_capacity(kind, resource, 1) for kind in kinds))
    if (supply := _supply(inventory, chosen)) < layout.world and not inventory.unknown_growth:
        sizes = ", ".join(f"{kind.count:g} x {_capacity(kind, resource, 1)}" for kind in kinds)
        raise InputError(
            f"parallel.workers: the cluster can never supply {chosen.describe()}: its nodes ({sizes} GPUs) "
            f"give {supply:g} at most. Ask for fewer, or add nodes."
        )
    return chosen


def _share(cores: float) -> float:
    """Ray takes whole amounts, or fractions below 1."""
    return math.floor(cores) or max(1, math.floor(1000 * cores)) / 1000


def _capacity(kind: NodeKind, resource: str, amount: float) -> int:
    """How many workers one such node holds."""
    return int(kind.resources.get(resource, 0) / amount + 1e-9)


def _supply(inventory: Inventory, request: Request) -> float:
    def workers_on(kinds: list[NodeKind]) -> float:
        blocks = (
            (_capacity(kind, request.resource, request.amount) // request.block, kind.count)
            for kind in kinds
        )
        return sum(request.block * each * count for each, count in blocks if each)

    # The autoscaler's counts include those of its nodes that are up.
    return max(workers_on(inventory.live), workers_on(inventory.addable))


def find_nodes(request: Request, deadline: float, wanted: Wanted) -> list[str]:
    """Each rank's node. A pending group is also what makes the autoscaler add nodes."""
    group = reserve(request)
    others: list[Any] = []
    gave_way = False  # Ray raises when a group that has been removed is waited for.
    notice = time.monotonic() + FIRST_NOTICE_SECONDS
    try:
        while not group.wait(1):
            if not (count := wanted()):
                raise Unwanted
            if others and not gave_way and others[0].wait(0):
                ray.util.remove_placement_group(others[0])  # It took the nodes that we wait for.
                gave_way = True
            elif count > 1 and not others:
                others.append(reserve(request, count - 1))
            if time.monotonic() >= min(notice, deadline):
                free = ray.available_resources().get(request.resource, 0)
                state = f"{request.describe()}; {free:g} {request.resource}s are free"
                if time.monotonic() >= deadline:
                    raise RunFailed(
                        f"Gave up waiting for {state}. Free some, or raise parallel.wait_minutes."
                    )
                events.say(f"Waiting for {state} ...")
                notice += NOTICE_SECONDS
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"].values()
        return [node for node in sorted(nodes) for _ in range(request.block)]
    finally:
        for reserved in (*others, group):
            ray.util.remove_placement_group(reserved)


def is_placed(group: Any) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


def reserve(request: Request, groups: int = 1) -> Any:
    count = groups * request.workers // request.block
    amount = round(request.amount * request.block, 4)
    return ray.util.placement_group(
        [{request.resource: amount}] * count,
        strategy="PACK",
        bundle_label_selector=[request.labels] * count if request.labels else None,
    )
