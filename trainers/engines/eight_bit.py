"""bitsandbytes' AdamW, whose moments take one byte each."""

from collections.abc import Sequence

import torch
from torch import nn

from trainers.engines.base import parameter_groups
from trainers.job import OptimizerSpec

# Checkpoints keep these as they are, since quantizing the moments again would change them.
EIGHT_BIT_MOMENTS = {
    "state1": torch.uint8,
    "state2": torch.uint8,
    "absmax1": torch.float32,
    "absmax2": torch.float32,
}
FEWEST_WEIGHTS = 4096


def eight_bit_parameters(model: nn.Module, trained: Sequence[nn.Parameter]) -> set[nn.Parameter]:
    """As in transformers' trainer, embeddings and small tensors keep their moments in float32."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {p for p in trained if p.numel() >= FEWEST_WEIGHTS and p not in tables}


def adamw_8bit(parameters: Sequence[nn.Parameter], spec: OptimizerSpec) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    groups = parameter_groups(parameters, spec)
    adam = AdamW8bit(groups, spec.lr, spec.betas, spec.eps, min_8bit_size=FEWEST_WEIGHTS)
    # So that one that has had no gradient yet can be saved like any other.
    for number, group in enumerate(adam.param_groups):
        for place, parameter in enumerate(group["params"]):
            adam.init_state(group, parameter, number, place)
    optimizer: torch.optim.Optimizer = adam
    return optimizer
