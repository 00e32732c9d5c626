"""The nodes that a cluster has, and those that its autoscaler could add.

Ray has no public way to ask for the second, for drains, for each node's free GPUs or whether this
process started it. Its private ones are used only here.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from orchestrator.planning.cluster_file import ACCELERATOR_LABEL, NodeKind, read_cluster_file

NODE_ID = "ray.io/node-id"
ACCELERATOR_RESOURCE = "accelerator_type:"
# KubeRay sets these in a head's pod, and keeps its worker groups to itself.
KUBERAY_VARIABLES = {"RAY_CLUSTER_NAME", "KUBERNETES_SERVICE_HOST"}


@dataclass(frozen=True)
class Inventory:
    live: list[NodeKind]
    addable: list[NodeKind]
    unknown_growth: bool = False
    """Nodes may come, of which nothing is known."""

    @property
    def kinds(self) -> list[NodeKind]:
        return self.live + self.addable

    def training_resource(self, device: str) -> str:
        """GPU or CPU, for a value of `parallel.device`."""
        if device != "auto":
            return device.upper()
        offered = {name for kind in self.kinds for name, n in kind.resources.items() if n}
        # A head that offers nothing is there to start workers, and those are taken to have GPUs.
        awaits_gpus = self.unknown_growth and "CPU" not in offered
        return "GPU" if "GPU" in offered or awaits_gpus else "CPU"

    def selected(self, labels: dict[str, str]) -> "Inventory":
        live = [kind for kind in self.live if labels.items() <= kind.labels.items()]
        # The autoscaler does not tell a type's labels, so one that isn't known to differ may match.
        addable = [k for k in self.addable if labels.items() <= (labels | k.labels).items()]
        return Inventory(live, addable, self.unknown_growth)


def take_inventory() -> Inventory:
    live = [NodeKind(node["Resources"], 1, node["Labels"]) for node in live_nodes({})]
    if _started_here():  # The machine's file and variables tell of another cluster.
        return Inventory(live, [])
    return inventory_of(live, _autoscaler_types(), os.environ.keys() >= KUBERAY_VARIABLES)


def inventory_of(live: list[NodeKind], types: list[NodeKind], on_kuberay: bool) -> Inventory:
    """By resources and not by a count of nodes, as `types` may leave out the head or other nodes."""

    def total(kinds: list[NodeKind], resource: str) -> float:
        return sum(k.resources[resource] * k.count for k in kinds if k.resources.get(resource))

    def cores(kinds: list[NodeKind]) -> float:
        return total([kind for kind in kinds if not kind.resources.get("GPU")], "CPU")

    grows = total(types, "GPU") > total(live, "GPU") or cores(types) > cores(live)
    undescribed = any(kind.count and not kind.resources for kind in types)
    awaited = undescribed and sum(kind.count for kind in types) > len(live)
    return Inventory(live, types if grows else [], awaited or (on_kuberay and not types))


def live_nodes(labels: dict[str, str]) -> list[dict[str, Any]]:
    nodes = [n for n in ray.nodes() if n["Alive"] and labels.items() <= n["Labels"].items()]
    return sorted(nodes, key=lambda node: node["NodeManagerAddress"])


def are_alive(node_ids: list[str]) -> bool:
    return set(node_ids) <= {node["NodeID"] for node in live_nodes({})}


def free_gpus() -> dict[str, int]:
    """By node."""
    from ray._private.state import available_resources_per_node

    return {node: int(free.get("GPU", 0)) for node, free in available_resources_per_node().items()}


def draining_nodes() -> set[str]:
    from ray._private.state import state

    return set(state.get_draining_nodes())


def _started_here() -> bool:
    from ray._private.worker import global_worker

    return bool(global_worker.node.is_head())


def _autoscaler_types() -> list[NodeKind]:
    from ray._private.state import state

    config = state.get_cluster_config()
    if config is None:
        launched = Path.home() / "ray_bootstrap_config.yaml"
        return read_cluster_file(launched) if launched.exists() else []
    kinds = []
    for group in config.node_group_configs:
        cards = [name for name in group.resources if name.startswith(ACCELERATOR_RESOURCE)]
        labels = {ACCELERATOR_LABEL: cards[0].removeprefix(ACCELERATOR_RESOURCE)} if cards else {}
        count = math.inf if group.max_count < 0 else group.max_count
        kinds.append(NodeKind(dict(group.resources), count, labels))
    return kinds
