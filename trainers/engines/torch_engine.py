"""What DDP and FSDP2 share: torch's AdamW, clipping, and loss scaling for float16."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn

from trainers.batching.batches import Batch
from trainers.engines.base import (
    FIRST_LOSS_SCALE,
    LOSS_SCALE_WINDOW,
    Engine,
    Moment,
    Objective,
    adamw,
    set_adam_steps,
)
from trainers.job import OptimizerSpec
from trainers.modeling.forward import Scores


class TorchEngine(Engine):
    """Trained weights are held in float32: half precision would round most updates away."""

    def start(self, trained: Sequence[nn.Parameter], optimizer: OptimizerSpec) -> None:
        self._trained, self._hooks = list(trained), ExitStack()
        self._scale = FIRST_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        self._steps_at_scale = 0
        self._optimizer = adamw(trained, optimizer)
        self._max_norm = optimizer.max_grad_norm or math.inf

    def _backward(self, module: nn.Module, batch: Batch, objective: Objective) -> Scores:
        scores = Scores(*module(batch))
        (objective(scores) * self._scale).backward()
        return scores

    def step(self, lr: float) -> float:
        gradients = [p.grad for p in self._trained if p.grad is not None]
        scaled = self._whole(nn.utils.get_total_norm(gradients)).float()
        # The fused kernel unscales, clips and skips by itself, so the host need not wait to decide.
        excess = ((scaled / self._scale + 1e-6) / self._max_norm).clamp(min=1)
        vars(self._optimizer).update(
            grad_scale=excess * self._scale, found_inf=(~scaled.isfinite()).float()
        )
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        norm: float = scaled.item() / self._scale
        if self.dtype == torch.float16:
            self._steps_at_scale += 1
            if not math.isfinite(norm):
                self.set_loss_scale(max(1.0, self._scale / 2))
            elif self._steps_at_scale == LOSS_SCALE_WINDOW:
                self.set_loss_scale(self._scale * 2)
        return norm

    def read(self, parameter: nn.Parameter, moment: Moment | None = None) -> torch.Tensor:
        if moment is None:
            return self._whole(parameter.detach())
        held = self._optimizer.state.get(parameter, {}).get(moment)
        return torch.zeros(parameter.shape) if held is None else self._whole(held)

    def write(
        self, parameter: nn.Parameter, value: torch.Tensor, moment: Moment | None = None
    ) -> None:
        held = (
            self._optimizer.state.get(parameter, {}).get(moment) if moment else parameter.detach()
        )
        if held is not None:  # A parameter that never gets a gradient has no moments.
            self._assign(held, value)

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _assign(self, held: torch.Tensor, value: torch.Tensor) -> None:
        held.copy_(value)

    def set_step_count(self, steps: int) -> None:
        set_adam_steps(self._optimizer, steps)

    @property
    def loss_scale(self) -> float:
        return self._scale

    def set_loss_scale(self, scale: float) -> None:
        self._scale, self._steps_at_scale = scale, 0

    def finish(self) -> None:
        self._trained = []
        self._hooks.close()
        vars(self).pop("_optimizer", None)
