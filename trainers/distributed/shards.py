"""DTensors that are split along their mesh's last dimension, and repeated along any other."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def own_range(count: int, mesh: DeviceMesh) -> range:
    """The last ranks' may be short or empty."""
    size = -(-count // mesh.shape[-1])
    first = size * mesh.get_local_rank(mesh.ndim - 1)
    return range(count)[first : first + size]


def own_shard(whole: torch.Tensor, mesh: DeviceMesh, dim: int = 0) -> torch.Tensor:
    own = own_range(whole.shape[dim], mesh)
    return whole.narrow(dim, own.start, len(own))


def from_shards(shard: torch.Tensor, shape: torch.Size, mesh: DeviceMesh, dim: int = 0) -> DTensor:
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(dim)]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(shard, mesh, placements, shape=shape, stride=stride)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def split_dim(tensor: DTensor) -> int:
    placement = tensor.placements[-1]
    assert isinstance(placement, Shard)
    return placement.dim
