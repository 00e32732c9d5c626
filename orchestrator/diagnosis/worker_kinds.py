"""Has the autoscaler start one node of each kind of worker, so that `doctor` can examine it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from orchestrator import events
from orchestrator.planning.cluster_file import ACCELERATOR_LABEL, NodeKind
from orchestrator.pool.inventory import ACCELERATOR_RESOURCE, NODE_ID, Inventory, live_nodes
from orchestrator.pool.placement import is_placed

Node = dict[str, Any]
HEAD = "node:__internal_head__"
# A started node has less of these than its type says, or other ones.
UNSTEADY = ("memory", "object_store_memory", "node:")
# The autoscaler may answer with a larger kind, and each of those costs money.
MOST_REQUESTS = 3
ANY_SIZE = "what an autoscaler that lists no kinds will start"
POLL_SECONDS, NOTICE_SECONDS = 0.5, 60


def worker_kinds(inventory: Inventory, labels: dict[str, str], resource: str) -> list[NodeKind]:
    """The kinds that the autoscaler can add, and that a run with these labels could train on."""
    chosen = inventory.selected(labels)
    kinds = [kind for kind in chosen.addable if kind.count and kind.resources.get(resource)]
    for head in (node for node in inventory.live if HEAD in node.resources):
        if own := _kind_of(head.resources, head.labels, [k for k in kinds if k.count == 1]):
            kinds.remove(own)
    kinds = [kind for kind in kinds if labels.items() <= kind.labels.items()] or kinds
    alike = {repr((_shape(kind.resources), sorted(kind.labels.items()))): kind for kind in kinds}
    return list(alike.values())


@contextmanager
def one_of_each(
    inventory: Inventory, labels: dict[str, str], resource: str, minutes: float
) -> Iterator[tuple[list[Node], list[str]]]:
    """Gives the nodes to examine, and a description of each kind that did not come. Until the end,
    one node of each other kind is kept from going idle."""
    kinds = worker_kinds(inventory, labels, resource)
    up = [node for node in live_nodes(labels) if node["Resources"].get(resource)]
    if inventory.unknown_growth and not kinds and not up:
        kinds = [NodeKind({resource: 1}, 1, labels, ANY_SIZE)]
    requests = _Requests(kinds)
    try:
        deadline = (notice := time.monotonic()) + 60 * minutes
        while (lacking := requests.look()) and (now := time.monotonic()) < deadline:
            requests.ask(lacking)
            if now >= notice:
                names = "; ".join(describe(kinds[index]) for index in lacking)
                left = f"{round((deadline - now) / 60, 1):g}"
                events.say(f"Waiting up to {left} minutes for the autoscaler to start {names} ...")
                notice += NOTICE_SECONDS
            time.sleep(POLL_SECONDS)
        requests.withdraw(lacking)
        nodes = [node for node in requests.nodes if labels.items() <= node["Labels"].items()]
        yield nodes, [describe(kinds[index]) for index in lacking]
    finally:
        requests.release()


def describe(kind: NodeKind) -> str:
    parts = [
        name.removeprefix(ACCELERATOR_RESOURCE)
        if name.startswith(ACCELERATOR_RESOURCE)
        else f"{amount:g} {name}{'s' * (amount > 1 and name in ('CPU', 'GPU'))}"
        for name, amount in _shape(kind.resources).items()
    ]
    parts += [f"{key}={value}" for key, value in _selector(kind).items()]
    return f"a node with {', '.join(parts)}"


class _Requests:
    """Placement groups, and not `request_resources`: they end with this job, and undo nobody's."""

    def __init__(self, kinds: list[NodeKind]) -> None:
        self.nodes: list[Node] = []
        self._kinds, self._made = kinds, [0] * len(kinds)
        self._asking: dict[int, Any] = {}
        self._holding: dict[str, Any] = {}

    def look(self) -> list[int]:
        """The kinds that are still lacking."""
        self.nodes = live_nodes({})
        seen = _examples(self._kinds, self.nodes)
        for node in set(seen.values()) - self._holding.keys():
            self._holding[node] = _group({"memory": 1}, {NODE_ID: node})
        self.withdraw(list(seen))
        return [index for index in range(len(self._kinds)) if index not in seen]

    def ask(self, lacking: list[int]) -> None:
        # Read in this order, so that a group which is placed has its node among those seen.
        placed = [index for index, group in self._asking.items() if is_placed(group)]
        nodes = live_nodes({})
        self.withdraw(placed)
        seen, up = _examples(self._kinds, nodes), ",".join(node["NodeID"] for node in nodes)
        for index in set(lacking) - seen.keys() - self._asking.keys():
            if self._made[index] < MOST_REQUESTS:
                kind = self._kinds[index]
                selector = _selector(kind) | {NODE_ID: f"!in({up})"}
                self._asking[index] = _group(_shape(kind.resources), selector)
                self._made[index] += 1

    def withdraw(self, indices: list[int]) -> None:
        for index in self._asking.keys() & indices:
            ray.util.remove_placement_group(self._asking.pop(index))

    def release(self) -> None:
        for group in (*self._asking.values(), *self._holding.values()):
            ray.util.remove_placement_group(group)


def _group(bundle: dict[str, float], selector: dict[str, str]) -> Any:
    return ray.util.placement_group([bundle], bundle_label_selector=[selector])


def _shape(resources: dict[str, float]) -> dict[str, float]:
    return {k: n for k, n in sorted(resources.items()) if n and not k.startswith(UNSTEADY)}


def _selector(kind: NodeKind) -> dict[str, str]:
    """Where a resource names the card, the autoscaler may not know of the label."""
    named = any(name.startswith(ACCELERATOR_RESOURCE) for name in kind.resources)
    return {k: v for k, v in kind.labels.items() if not (named and k == ACCELERATOR_LABEL)}


def _examples(kinds: list[NodeKind], nodes: list[Node]) -> dict[int, str]:
    """A worker's id, by the index of its kind."""
    workers = [node for node in nodes if HEAD not in node["Resources"]]
    found = ((_kind_of(n["Resources"], n["Labels"], kinds), n["NodeID"]) for n in workers)
    return {kinds.index(kind): node for kind, node in found if kind}


def _kind_of(
    resources: dict[str, float], labels: dict[str, str], kinds: list[NodeKind]
) -> NodeKind | None:
    """The fullest description that the node meets: a file may give fewer cores than Ray finds."""

    def is_met(kind: NodeKind) -> bool:
        same_gpus = resources.get("GPU", 0) == kind.resources.get("GPU", 0)
        return (
            (same_gpus or kind.description == ANY_SIZE)
            and all(resources.get(name, 0) >= n for name, n in _shape(kind.resources).items())
            and _selector(kind).items() <= labels.items()
        )

    def fullness(kind: NodeKind) -> tuple[float, ...]:
        return len(_shape(kind.resources)) + len(kind.labels), kind.resources.get("CPU", 0)

    return max(filter(is_met, kinds), key=fullness, default=None)
