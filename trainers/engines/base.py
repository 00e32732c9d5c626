"""An engine holds a base across the ranks, and gives each job an optimizer on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trainers.batching.batches import Batch
from trainers.distributed.ranks import Ranks
from trainers.job import EngineSpec, ModelSpec, OptimizerSpec
from trainers.modeling.adapter import RATE_RATIO
from trainers.modeling.forward import Scores

Moment = str
"""The name of a tensor that an optimizer keeps for a parameter."""
MOMENTS = ("exp_avg", "exp_avg_sq")
Loss = Callable[[Scores], torch.Tensor]
FIRST_LOSS_SCALE, LOSS_SCALE_WINDOW = 2.0**16, 1000


class Engine(ABC):
    """Any method, here or of an optimizer, may be a collective: all ranks call them in one order."""

    model: PreTrainedModel
    lockstep: bool = False
    """Whether each forward or backward pass is a collective too."""
    costly_passes: bool = False
    """Whether each of those moves the whole model or all its gradients, so that few are best."""

    def __init__(self, spec: EngineSpec, ranks: Ranks, dtype: torch.dtype, *, full: bool) -> None:
        self.spec, self.ranks, self.dtype, self.full = spec, ranks, dtype, full

    @abstractmethod
    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        """Sets `self.model`, with every parameter frozen."""

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """A weight, or what is sharded like one: whole, and at the best precision that is held."""
        return tensor.detach()

    @abstractmethod
    def optimizer(self, trained: Sequence[nn.Parameter], spec: OptimizerSpec) -> "Optimizer":
        """For training. A model that only answers is used as it was loaded."""

    def frozen(self, cleanup: ExitStack) -> Callable[..., Scores]:
        """Until `cleanup`, calls the model for a caller who trains tensors that are no part of it."""
        return self.model


class OptimizerState(ABC):
    """What a checkpoint keeps of an optimizer."""

    def moments(self, parameter: nn.Parameter) -> dict[Moment, torch.dtype]:
        return dict.fromkeys(MOMENTS, torch.float32)

    @abstractmethod
    def read(self, parameter: nn.Parameter, moment: Moment | None = None) -> torch.Tensor:
        """A parameter, as `Engine.read` gives it, or one of its moments; whole."""

    @abstractmethod
    def write(
        self, parameter: nn.Parameter, value: torch.Tensor, moment: Moment | None = None
    ) -> None:
        """The inverse of `read`. Weights take effect with the next step; moments need one before."""

    @abstractmethod
    def set_step_count(self, steps: int) -> None:
        """For Adam's bias correction."""

    @property
    @abstractmethod
    def loss_scale(self) -> float: ...

    @abstractmethod
    def set_loss_scale(self, scale: float) -> None: ...


class Optimizer(OptimizerState):
    """Trains one set of parameters: their gradients across the ranks, clipping, loss scale and AdamW."""

    @abstractmethod
    def accumulate(self, batch: Batch, loss: Loss, *, last: bool) -> Scores:
        """Forward and backward. Gradients are summed over batches and averaged over `ranks.dp_cp`."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """The gradient's norm before clipping. If it isn't finite, the step does not count."""

    @abstractmethod
    def close(self) -> None:
        """Frees its state, and undoes all that it did to the model."""

    def _refresh(self, copies: dict[nn.Parameter, torch.Tensor]) -> None:
        """After a step; see `precision.in_float32`."""
        for parameter, copy in copies.items():
            if parameter.requires_grad:
                copy.copy_(self.read(parameter))


def adamw(
    parameters: Sequence[nn.Parameter], spec: OptimizerSpec, apart: Container[nn.Parameter] = ()
) -> torch.optim.AdamW:
    groups = parameter_groups(parameters, spec, apart)
    return torch.optim.AdamW(groups, lr=spec.lr, betas=spec.betas, eps=spec.eps, fused=True)


def parameter_groups(
    parameters: Sequence[nn.Parameter], spec: OptimizerSpec, apart: Container[nn.Parameter] = ()
) -> list[dict[str, Any]]:
    """Biases and norms don't decay, as in transformers' trainer. `apart` get groups of their own."""
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for parameter in parameters:
        matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
        kind = spec.weight_decay * matrix, getattr(parameter, RATE_RATIO, 1.0), parameter in apart
        groups.setdefault(kind, []).append(parameter)
    return [
        {"params": members, "weight_decay": decay, RATE_RATIO: ratio}
        for (decay, ratio, _), members in groups.items()
    ]


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group[RATE_RATIO]


def set_adam_steps(optimizer: torch.optim.Optimizer, steps: int) -> None:
    for state in optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"].fill_(steps)
        elif "step" in state:
            state["step"] = steps
