"""Expert parallelism: each rank owns some experts, and tokens travel to them and back.

transformers' own dispatch cannot hand an adapter's factors to the experts.
"""

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from trainers.distributed.mesh import Axis
from trainers.distributed.ranks import Ranks

AXES = ("expert_dp", "ep")


def expert_mesh(ranks: Ranks, ep: int) -> DeviceMesh:
    """Neighbouring ranks hold one copy of the experts between them."""
    return init_device_mesh(ranks.device.type, (ranks.size // ep, ep), mesh_dim_names=AXES)


def mesh_of_experts(tensor: torch.Tensor) -> DeviceMesh | None:
    """If the tensor is divided among an expert group."""
    if isinstance(tensor, DTensor) and tensor.device_mesh.mesh_dim_names == AXES:
        return tensor.device_mesh
    return None


class Dispatch:
    """One layer's exchange. Rows stand in groups, and each rank owns as many groups as the next."""

    def __init__(self, mesh: DeviceMesh, counts: torch.Tensor) -> None:
        """`counts` has the number of this rank's rows in each group."""
        self._axis = axis = Axis.of(mesh.get_group("ep"))
        outgoing = counts.view(axis.size, -1)
        incoming = axis.transpose(outgoing)
        # The only wait for the device in the layer.
        self._sent, self._received = torch.stack([outgoing, incoming]).sum(2).tolist()
        own = torch.arange(incoming.shape[1], device=counts.device).repeat(axis.size)
        arriving = own.repeat_interleave(incoming.flatten(), output_size=sum(self._received))
        self.groups, self._order = arriving.sort(stable=True)
        """Of each row that `to_owners` gives, counted from this rank's first."""

    def to_owners(self, rows: torch.Tensor) -> torch.Tensor:
        return self._axis.exchange(rows, self._sent, self._received)[self._order]

    def back(self, rows: torch.Tensor) -> torch.Tensor:
        return self._axis.exchange(rows[self._order.argsort()], self._received, self._sent)
