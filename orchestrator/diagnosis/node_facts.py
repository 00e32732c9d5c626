"""Runs on a node, and tells what it has. It holds no GPU, so a busy node answers too."""

import os
import shutil
import socket
import subprocess
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from orchestrator.diagnosis.worker_imports import check_imports, distinct, is_installed
from orchestrator.versions import versions
from trainers.storage.stores import Store, StoreDown, StoreRefused, cache_folder, is_uri

GIB, STORE_SECONDS = 2**30, 10
RDMA_DEVICES = Path("/sys/class/infiniband")


class ImportOrder(NamedTuple):
    needed: list[str]
    if_installed: list[str]
    model_type: str | None
    gpu: bool
    """Whether torch should reach the node's GPUs."""


def node_facts(probe: str | None, env: dict[str, str]) -> dict[str, Any]:
    """`probe` is a folder or URI that the driver has just made below the output."""
    _take_on(env)
    cache = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
    shared = Path("/dev/shm")
    return {
        "host": socket.gethostname(),
        "gpus": _gpus(),
        "versions": versions(),
        "memory_gib": round(psutil.virtual_memory().total / GIB, 1),
        "shared_memory_gib": round(shutil.disk_usage(shared).total / GIB, 2)
        if shared.exists()
        else None,
        "disk_free_gib": round(shutil.disk_usage(cache).free / GIB, 1),
        "rdma": rdma_ports(RDMA_DEVICES),
        "storage_problem": probe and _storage_problem(probe),
    }


def node_imports(order: ImportOrder, env: dict[str, str], seconds: int) -> dict[str, Any]:
    _take_on(env)
    if not order.gpu:  # Some imports take memory on a GPU, which another job may need.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    features = [*order.needed, *filter(is_installed, order.if_installed)]
    failures = check_imports(features, order.model_type, seconds, gpu=order.gpu)
    return {"features": features, "failures": [f._asdict() for f in distinct(failures)]}


def _take_on(env: dict[str, str]) -> None:
    """A worker is running when it gets `env`, too late for what the loader and Python read at their
    start. The imports' new processes must not pass with the help of those."""
    os.environ.update({k: v for k, v in env.items() if not k.startswith(("LD_", "PYTHON"))})


def _gpus() -> list[dict[str, Any]]:
    command = [
        "nvidia-smi",
        "--query-gpu=name,memory.total,driver_version",
        "--format=csv,noheader,nounits",
    ]
    try:
        listed = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=30
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return gpus_in(listed)


def gpus_in(listed: str) -> list[dict[str, Any]]:
    rows = [line.rsplit(", ", 2) for line in listed.splitlines() if line.count(", ") >= 2]
    return [
        {
            "name": name,
            "memory_gib": round(int(mib) / 1024, 1) if mib.isdigit() else None,
            "driver": driver,
        }
        for name, mib, driver in rows
    ]


def rdma_ports(devices: Path) -> list[dict[str, Any]]:
    def read(port: Path, name: str) -> str:
        try:
            return (port / name).read_text().strip()
        except OSError:
            return "unknown"

    return [
        {
            "device": f"{port.parents[1].name}:{port.name}",
            "active": read(port, "state").endswith(": ACTIVE"),
            "link": read(port, "link_layer"),
            "rate": read(port, "rate"),
        }
        for port in sorted(devices.glob("*/ports/*"))
    ]


def _storage_problem(probe: str) -> str | None:
    name = uuid.uuid4().hex
    try:
        if is_uri(probe):
            Store(probe, STORE_SECONDS).write(name, b"")
        elif Path(probe).is_dir():
            Path(probe, name).touch()
        else:
            return "it does not see the folder that the driver sees"
    except (StoreDown, StoreRefused, OSError) as error:
        return str(error)
    return None
