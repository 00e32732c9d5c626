"""The forward pass of fused experts, which may have adapters, be quantized, or be divided among ranks."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from trainers.distributed.expert_parallel import Dispatch, mesh_of_experts
from trainers.distributed.shards import local
from trainers.kernels.gating import gated_halves
from trainers.kernels.grouped import ALIGNMENT, PackedProduct, grouped
from trainers.kernels.packing import Packing
from trainers.kernels.permutation import Permutation

FACTORED_EXPERTS = "raysft_factored"
# On a module, the `Packing` of each quantized weight. It outlives sharding.
PACKINGS = "_raysft_packings"
# Likewise its activation's name, while its gate is fused.
FUSED_GATE = "_raysft_fused_gate"


class Factors(NamedTuple):
    """LoRA's, for one weight of this rank's experts and for each copy of the batch."""

    down: torch.Tensor
    """By expert, copy, rank and input."""
    up: torch.Tensor
    """By expert, copy, rank and output."""
    scale: torch.Tensor | float
    """For each copy, or for all."""
    dropout: float


def choose_factored_experts(model: PreTrainedModel, undo: ExitStack) -> bool:
    """Its experts then take `Factors` under their weights' names. Its own code may ignore the choice."""
    undo.callback(model.set_experts_implementation, model.get_experts_implementation())
    model.set_experts_implementation(FACTORED_EXPERTS)
    return FACTORED_EXPERTS in model.get_experts_implementation().values()


def packing_of(module: Any, name: str, weight: torch.Tensor) -> Packing | None:
    """A copy that is trained whole has its module's marks, but plain weights."""
    return None if weight.is_floating_point() else vars(module).get(PACKINGS, {}).get(name)


def experts_forward(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    **factors: Factors,
) -> torch.Tensor:
    order = Permutation(top_k_index)
    # The sort is stable, so each expert's rows stand in the order of their copies.
    copies = max((lora.down.shape[1] for lora in factors.values()), default=1)
    groups = order.experts * copies + order.tokens // (len(hidden_states) // copies)
    held = packing_of(experts, "down_proj", experts.down_proj) or experts.down_proj
    rows = order.spread(hidden_states).to(held.dtype)
    if (mesh := mesh_of_experts(experts.down_proj)) is None:
        outputs = _own_experts(experts, rows, groups, copies, factors)
    else:
        ends = _ends(groups, len(experts.down_proj) * copies)
        dispatch = Dispatch(mesh, ends.diff(prepend=ends.new_zeros(1)))
        rows = dispatch.to_owners(rows)
        outputs = dispatch.back(_own_experts(experts, rows, dispatch.groups, copies, factors))
    return order.combine(outputs, top_k_weights, hidden_states.dtype)


ExpertsInterface.register(FACTORED_EXPERTS, experts_forward)


def _own_experts(
    experts: Any, rows: torch.Tensor, groups: torch.Tensor, copies: int, factors: dict[str, Factors]
) -> torch.Tensor:
    """The rows are sorted by their groups. Each expert has one for each copy of the batch."""
    if not len(rows):  # Its backward must still run, and give gradients of zero.
        spare = F.pad(rows, (0, 0, 0, 1)), groups.new_zeros(1)
        return _own_experts(experts, *spare, copies, factors)[:0]
    dtype, fine_ends = rows.dtype, _ends(groups, len(local(experts.down_proj)) * copies)
    ends = fine_ends[copies - 1 :: copies].contiguous()

    def base(inputs: torch.Tensor, name: str) -> torch.Tensor:
        weight, own_ends = local(getattr(experts, name)), ends
        if (packing := packing_of(experts, name, weight)) is None:
            return grouped(inputs, weight if experts.is_transposed else weight.mT, ends)
        # As in decoding: only the experts that are visited are unpacked.
        if len(rows) < len(weight):
            weight = weight[groups // copies]
            own_ends = torch.arange(1, len(rows) + 1, device=ends.device, dtype=ends.dtype)
        return PackedProduct.apply(inputs, weight, own_ends, packing, experts.is_transposed)

    def update(inputs: torch.Tensor, name: str) -> torch.Tensor | None:
        if (lora := factors.get(name)) is None:
            return None
        down, up = (_aligned(factor, dtype) for factor in lora[:2])
        thin = grouped(F.dropout(inputs, lora.dropout, experts.training), down.mT, fine_ends)
        scale = lora.scale
        scale = scale[groups % copies, None] if isinstance(scale, torch.Tensor) else scale
        return grouped((thin * scale).to(dtype), up, fine_ends)

    def terms(inputs: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        outputs = base(inputs := inputs.to(dtype), name)
        if experts.has_bias:
            outputs = outputs + local(getattr(experts, f"{name}_bias"))[groups // copies]
        return outputs, update(inputs, name)

    def project(inputs: torch.Tensor, name: str) -> torch.Tensor:
        outputs, added = terms(inputs, name)
        return outputs if added is None else outputs + added

    if not experts.has_gate:
        return project(experts.act_fn(project(rows, "up_proj")), "down_proj")
    if activation := vars(experts).get(FUSED_GATE):
        return project(gated_halves(*terms(rows, "gate_up_proj"), activation), "down_proj")
    return project(experts._apply_gate(project(rows, "gate_up_proj")), "down_proj")


def _aligned(factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    factor = factor.to(dtype, memory_format=torch.contiguous_format)
    spare = -factor.shape[2] % ALIGNMENT
    return (F.pad(factor, (0, 0, 0, spare)) if spare else factor).flatten(0, 1).contiguous()


def _ends(groups: torch.Tensor, count: int) -> torch.Tensor:
    every = torch.arange(count, device=groups.device)
    return torch.searchsorted(groups, every, right=True, out_int32=True)
