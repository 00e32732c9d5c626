"""This process's place in its group and on the mesh, and the few collectives that the loop needs."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainers.distributed.mesh import ALONE, Axis

T = TypeVar("T")
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
NO_TIMEOUT = timedelta(days=20)  # In milliseconds, it still fits a C int.


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    local_size: int
    device: torch.device
    axes: Mapping[str, Axis] = field(default_factory=dict, compare=False)
    """The mesh, by the axes' names. Without any, all ranks are data-parallel."""

    def with_axes(self, **groups: dist.ProcessGroup) -> "Ranks":
        return replace(self, axes={name: Axis.of(group) for name, group in groups.items()})

    @property
    def dp(self) -> Axis:
        """Ranks along it take different rows, so losses are summed over it."""
        return self.axes["dp"] if self.axes else Axis(self.rank, self.size, dist.group.WORLD)

    @property
    def cp(self) -> Axis:
        """Ranks along it take different tokens of the same rows."""
        return self.axes.get("cp", ALONE)

    @property
    def dp_cp(self) -> Axis:
        """Ranks along it take different tokens, so gradients are averaged over it."""
        return self.axes.get("dp_cp", self.dp)

    def with_context(self, cp: int) -> "Ranks":
        """Neighbouring ranks share their rows."""
        names, world = ("dp", "cp"), dist.group.WORLD
        assert world is not None
        mesh = init_device_mesh(self.device.type, (self.size // cp, cp), mesh_dim_names=names)
        return self.with_axes(**{name: mesh.get_group(name) for name in names}, dp_cp=world)

    def sum_over_batch(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, of what only a pipeline's last stage knows about its own rows."""
        return self.dp.sum(self.axes["pp"].sum(tensor) if "pp" in self.axes else tensor)

    def sharding_mesh(self, *, within_nodes: bool) -> DeviceMesh:
        """`dp_cp` as FSDP2 takes it: `dp_shard`, and `dp_replicate` across nodes."""
        kind, dp = self.device.type, self.dp_cp
        assert dp.group is not None
        if not within_nodes:
            return DeviceMesh.from_group(dp.group, kind, mesh_dim_names=("dp_shard",))
        inner = self.size // dp.size  # Other axes lie within a node, among neighbouring ranks.
        sizes = {"dp_replicate": self.size // self.local_size, "dp_shard": self.local_size // inner}
        sizes |= {"inner": inner} if inner > 1 else {}
        mesh = init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return mesh["dp_replicate", "dp_shard"]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set."""
        if self.size == 1:
            return list(flags)
        dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int32, device=self.device))
        return counts.bool().tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def wait_for_all(self) -> None:
        """A barrier for waits of any length, such as for a download. It goes through the group's
        store, as a collective would time out; the driver's watch for hangs is its only limit."""
        if self.size == 1:
            return
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        barrier, earlier = divmod(store.add("raysft/arrivals", 1) - 1, self.size)
        if earlier == self.size - 1:
            store.set(f"raysft/barrier-{barrier}", "")
        store.wait([f"raysft/barrier-{barrier}"], NO_TIMEOUT)


def open_listener(host: str) -> socket.socket:
    """For rank 0 of a group that spans nodes. Left to itself, torch listens on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def network_store(ranks: Ranks, host: str, port: int, listener: socket.socket | None) -> dist.Store:
    return dist.TCPStore(
        host,
        port,
        ranks.size,
        is_master=listener is not None,
        timeout=COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )


def file_store(ranks: Ranks, path: str) -> dist.Store:
    """For a group on one node. A network store asks the name server about even a loopback peer."""
    store = dist.FileStore(path, ranks.size)
    store.set_timeout(COLLECTIVE_TIMEOUT)
    return store


def join(ranks: Ranks, store: dist.Store) -> None:
    on_gpu = ranks.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(ranks.device)
    # DeepSpeed and ms-swift read these, and take LOCAL_RANK for the device's index.
    os.environ.update(
        RANK=str(ranks.rank),
        WORLD_SIZE=str(ranks.size),
        LOCAL_WORLD_SIZE=str(ranks.local_size),
        LOCAL_RANK=str(ranks.device.index if on_gpu else ranks.rank % ranks.local_size),
    )
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=ranks.rank,
        world_size=ranks.size,
        timeout=COLLECTIVE_TIMEOUT,
        device_id=ranks.device if on_gpu else None,
    )
