"""What is wrong with the nodes that `doctor` has examined, and between them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

LEAST_SHARED_GIB, LEAST_DISK_GIB = 1, 10
REMEDIES = {
    "train": "Install raysft there with its `train` extra",
    "deepspeed": "Install raysft there with its `deepspeed` extra",
    "qlora": "Install raysft there with its `qlora` extra",
    "compressed-tensors": "Install raysft there with its `qlora` extra",
    "megatron": "Install raysft there with its `megatron` extra, and Transformer Engine",
    "megatron-cpu": "Install raysft there with its `megatron` extra",
}


def find_problems(nodes: list[dict[str, Any]], *, wants_rdma: bool) -> list[str]:
    problems = [f"{n['address']} did not answer: {n['error']}" for n in nodes if "error" in n]
    nodes = [node for node in nodes if "error" not in node]
    for node in nodes:
        problems += [f"{node['address']} {problem}" for problem in _problems_of(node, wants_rdma)]
    problems += _failed_imports(nodes)
    holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    with_gpus = [node for node in nodes if node["resources"]["gpu"]]
    for name in dict.fromkeys(name for node in nodes for name in node["versions"]):
        for node in nodes:
            # A head without GPUs may lack their libraries, and run a CPU build of the same release.
            if name in node["versions"] or node in with_gpus or not with_gpus:
                holders[name][node["versions"].get(name, "none").split("+")[0]].append(
                    node["address"]
                )
    for node in (node for node in nodes if node["gpus"]):
        holders["The GPU driver"][node["gpus"][0]["driver"]].append(node["address"])
    for name, versions in holders.items():
        if len(versions) > 1:
            listed = "; ".join(
                f"{version} on {', '.join(where)}" for version, where in versions.items()
            )
            problems.append(f"{name} differs between nodes: {listed}.")
    return problems


def _problems_of(node: dict[str, Any], wants_rdma: bool) -> Iterator[str]:
    gpus, shared = node["resources"]["gpu"], node["shared_memory_gib"]
    if node["gpus"] and len(node["gpus"]) < gpus:
        yield f"offers {gpus:g} GPUs to Ray, and its driver shows {len(node['gpus'])}."
    if gpus and shared is not None and shared < LEAST_SHARED_GIB:
        yield f"has {shared:g} GiB in /dev/shm, too little for NCCL. Give its container more."
    if node["disk_free_gib"] < LEAST_DISK_GIB:
        yield f"has only {node['disk_free_gib']:g} GiB free for its cache."
    if node["storage_problem"]:
        yield f"cannot write to the output: {node['storage_problem'].rstrip('.')}."
    if wants_rdma and gpus and not any(port["active"] for port in node["rdma"]):
        yield "has no active RDMA port, and the config asks for network=rdma."


def _failed_imports(nodes: list[dict[str, Any]]) -> Iterator[str]:
    """Nodes of one image fail alike, and are named together."""
    where: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for node in nodes:
        for failure in node["imports"]["failures"]:
            where[failure["feature"], failure["statement"], failure["cause"]].append(
                node["address"]
            )
    for (feature, statement, cause), addresses in where.items():
        absent = cause.startswith("ModuleNotFoundError") and feature in REMEDIES
        remedy = f" {REMEDIES[feature]}." if absent else ""
        yield f"On {', '.join(addresses)}, `{statement}` fails: {cause.rstrip('.')}.{remedy}"
