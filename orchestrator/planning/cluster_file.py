"""Reads the kinds of node from a Ray launcher file, or from a KubeRay RayCluster or RayJob."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config import yaml_text
from orchestrator.config.keys import lookup
from orchestrator.errors import InputError
from orchestrator.files.text import read_small_text
from orchestrator.planning.hardware import Hardware, card_memory

ACCELERATOR_LABEL = "ray.io/accelerator-type"
GPU_LIMITS = ("nvidia.com/gpu", "amd.com/gpu")


@dataclass(frozen=True)
class NodeKind:
    resources: dict[str, float]
    """Empty where only the started node can tell."""
    count: float
    """The most that there can be."""
    labels: dict[str, str] = field(default_factory=dict)
    description: str = ""

    @property
    def memory_gib(self) -> float | None:
        return card_memory(json.dumps([self.labels, list(self.resources), self.description]))


def hardware_of(kinds: list[NodeKind]) -> Hardware | None:
    """Of the GPU nodes: the smallest card among them, and the largest node."""
    with_gpus = [kind for kind in kinds if kind.resources.get("GPU") and kind.count]
    if not with_gpus:
        return None
    memories = [kind.memory_gib for kind in with_gpus]
    total = sum(kind.resources["GPU"] * kind.count for kind in with_gpus)
    return Hardware(
        memory_gib=min(memory or 0 for memory in memories) or None,
        per_node=max(int(kind.resources["GPU"]) for kind in with_gpus),
        most_workers=None if math.isinf(total) else int(total),
    )


def read_cluster_file(path: Path) -> list[NodeKind]:
    above = ""  # So that an error counts lines from the top of the file.
    for text in re.split(r"(?m)^---(?=\s|$)", read_small_text(path)):
        tree = yaml_text.typed(yaml_text.parse(above + text, str(path)).tree)
        above += "\n" * text.count("\n")
        try:
            # First, since the head's copy of such a file has a node type that says nothing.
            if lookup(tree, "provider.type") == "local":
                return _on_premises_kinds(tree)
            if lookup(tree, "available_node_types"):
                return _launcher_kinds(tree)
            spec = lookup(tree, "spec.rayClusterSpec") or lookup(tree, "spec")
            if lookup(spec, "headGroupSpec"):
                head = {"replicas": 1, **spec["headGroupSpec"]}
                return [_kuberay_kind(group) for group in (head, *spec.get("workerGroupSpecs", []))]
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path}: its node types cannot be read ({error}).") from None
    raise InputError(
        f"{path}: is neither a Ray launcher file that lists its nodes, nor a RayCluster or RayJob."
    )


def _launcher_kinds(tree: dict[str, Any]) -> list[NodeKind]:
    kinds = []
    for name, node in tree["available_node_types"].items():
        most = min(node.get("max_workers", math.inf), tree.get("max_workers", math.inf))
        count = node.get("max_workers", 0) + 1 if name == tree.get("head_node_type") else most
        resources = {key: float(amount) for key, amount in (node.get("resources") or {}).items()}
        description = f"{name} {node.get('node_config')}"
        kinds.append(NodeKind(resources, float(count), node.get("labels") or {}, description))
    return kinds


def _on_premises_kinds(tree: dict[str, Any]) -> list[NodeKind]:
    """Ray allows such a file no node types, so only its start commands tell of resources."""
    listed = lookup(tree, "provider.worker_ips")
    workers = min(math.inf if listed is None else len(listed), tree.get("max_workers", math.inf))
    return [
        _started_kind(" ".join(tree.get(f"{role}_start_ray_commands") or ()), count)
        for role, count in (("head", 1), ("worker", workers))
    ]


def _started_kind(commands: str, count: float) -> NodeKind:
    gpus, cpus = (re.search(rf"--num-{name}[= ]+(\d+)\b", commands) for name in ("gpus", "cpus"))
    if not gpus:
        return NodeKind({}, float(count), {}, commands)
    option = re.search(r"--labels[= ]+(\S+)", commands)
    labels = dict(re.findall(r"([\w./-]+)=([\w.-]+)(?=[,'\"]|$)", option[1])) if option else {}
    # Where Ray is left to count the cores, there is at least one.
    resources = {"GPU": float(gpus[1]), "CPU": float(cpus[1]) if cpus else 1.0}
    return NodeKind(resources, float(count), labels, commands)


def _kuberay_kind(group: dict[str, Any]) -> NodeKind:
    pod = lookup(group, "template.spec") or {}
    limits = lookup((pod.get("containers") or [{}])[0], "resources.limits") or {}
    declared = [lookup(group, key) for key in ("resources.GPU", "rayStartParams.num-gpus")]
    limited = sum(int(limits.get(name, 0)) for name in GPU_LIMITS)
    gpus = next((number for number in declared if number is not None), limited)
    count = group.get("maxReplicas", group.get("replicas", 1)) * group.get("numOfHosts", 1)
    description = (
        f"{group.get('groupName')} {pod.get('nodeSelector')} {group.get('rayStartParams')}"
    )
    return NodeKind({"GPU": float(gpus)}, float(count), group.get("labels") or {}, description)
