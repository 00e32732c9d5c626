"""The nodes that a cluster has, and those that its autoscaler could add.

Ray has no public way to ask for the second, for drains or for each node's free GPUs. Its private
ones are used only here.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import ray

from orchestrator.planning.cluster_file import ACCELERATOR_LABEL, NodeKind, read_cluster_file

ACCELERATOR_RESOURCE = "accelerator_type:"
# KubeRay sets these in a head's pod, and keeps its worker groups to itself.
KUBERAY_VARIABLES = {"RAY_CLUSTER_NAME", "KUBERNETES_SERVICE_HOST"}


@dataclass(frozen=True)
class Inventory:
    live: list[NodeKind]
    addable: list[NodeKind]
    unknown_growth: bool = False

    @property
    def kinds(self) -> list[NodeKind]:
        return self.live + self.addable

    def selected(self, labels: dict[str, str]) -> "Inventory":
        live = [
            kind for kind in self.live if all(kind.labels.get(k) == v for k, v in labels.items())
        ]
        # The autoscaler does not tell a type's labels, so one that isn't known to differ may match.
        addable = [
            kind
            for kind in self.addable
            if all(kind.labels.get(k, v) == v for k, v in labels.items())
        ]
        return Inventory(live, addable, self.unknown_growth)


def take_inventory() -> Inventory:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    live = [NodeKind(node["Resources"], 1, node.get("Labels", {})) for node in nodes]
    types = _autoscaler_types()
    # A cluster without an autoscaler reports each of its nodes as a type of one.
    grows = sum(kind.count for kind in types) > len(live)
    return Inventory(
        live, types if grows else [], not types and os.environ.keys() >= KUBERAY_VARIABLES
    )


def free_gpus() -> dict[str, int]:
    """By node."""
    from ray._private.state import available_resources_per_node

    return {node: int(free.get("GPU", 0)) for node, free in available_resources_per_node().items()}


def draining_nodes() -> set[str]:
    from ray._private.state import state

    return set(state.get_draining_nodes())


def _autoscaler_types() -> list[NodeKind]:
    from ray._private.state import state

    config = state.get_cluster_config()
    if config is None:
        launched = Path.home() / "ray_bootstrap_config.yaml"
        return read_cluster_file(launched) if launched.exists() else []
    kinds = []
    for group in config.node_group_configs:
        cards = [
            name.removeprefix(ACCELERATOR_RESOURCE)
            for name in group.resources
            if name.startswith(ACCELERATOR_RESOURCE)
        ]
        count = math.inf if group.max_count < 0 else group.max_count
        kinds.append(
            NodeKind(
                dict(group.resources),
                count,
                dict.fromkeys([ACCELERATOR_LABEL] * len(cards), "".join(cards[:1])),
            )
        )
    return kinds
