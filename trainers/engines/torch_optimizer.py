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
    Loss,
    Moment,
    Optimizer,
    adamw,
    set_adam_steps,
    set_rate,
)
from trainers.engines.eight_bit import EIGHT_BIT_MOMENTS, adamw_8bit, eight_bit_parameters
from trainers.job import OptimizerSpec
from trainers.modeling.forward import Scores


class TorchOptimizer(Optimizer):
    """Trained weights are held in float32: half precision would round most updates away."""

    def __init__(
        self, engine: Engine, trained: Sequence[nn.Parameter], spec: OptimizerSpec
    ) -> None:
        self._engine, self._trained, self._hooks = engine, list(trained), ExitStack()
        self._narrow = eight_bit_parameters(engine.model, trained) if spec.eight_bit else set()
        self._parts: dict[tuple[object, bool], list[nn.Parameter]] = {}
        for parameter in trained:
            self._parts.setdefault(self._part_of(parameter), []).append(parameter)
        self._adams = {
            key: adamw_8bit(part, spec) if key[1] else adamw(part, spec)
            for key, part in self._parts.items()
        }
        self._max_norm = spec.max_grad_norm or math.inf
        self.set_loss_scale(FIRST_LOSS_SCALE)

    def _part_of(self, parameter: nn.Parameter) -> tuple[object, bool]:
        """One operation takes many tensors, but only those of one mesh."""
        return getattr(parameter, "device_mesh", None), parameter in self._narrow

    def _backward(self, module: nn.Module, batch: Batch, loss: Loss) -> Scores:
        scores = Scores(*module(batch))
        self._scaler.scale(loss(scores)).backward()
        return scores

    def step(self, lr: float) -> float:
        norms = []
        for key, part in self._parts.items():
            self._scaler.unscale_(self._adams[key])
            gradients = [p.grad for p in part if p.grad is not None]
            norms.append(self._engine.read(nn.utils.get_total_norm(gradients)))
        norm = (total := nn.utils.get_total_norm(norms)).item()
        for key, adam in self._adams.items():
            if math.isfinite(norm):
                if norm > self._max_norm:
                    nn.utils.clip_grads_with_norm_(self._parts[key], self._max_norm, total)
                set_rate(adam, lr)
                adam.step()
            adam.zero_grad()
        self._scaler.update()
        if self.loss_scale < 1:  # What overflows unscaled has diverged.
            self.set_loss_scale(1.0)
        return norm

    def moments(self, parameter: nn.Parameter) -> dict[Moment, torch.dtype]:
        return EIGHT_BIT_MOMENTS if parameter in self._narrow else super().moments(parameter)

    def read(self, parameter: nn.Parameter, moment: Moment | None = None) -> torch.Tensor:
        if moment is None:
            return self._engine.read(parameter)
        held = self._moment(parameter, moment)
        return torch.zeros(parameter.shape) if held is None else self._engine.read(held)

    def write(
        self, parameter: nn.Parameter, value: torch.Tensor, moment: Moment | None = None
    ) -> None:
        held = self._moment(parameter, moment) if moment else parameter.detach()
        if held is not None:  # A parameter that never gets a gradient has no moments.
            self._assign(held, value)

    def _moment(self, parameter: nn.Parameter, moment: Moment) -> torch.Tensor | None:
        return self._adams[self._part_of(parameter)].state.get(parameter, {}).get(moment)

    def _assign(self, held: torch.Tensor, value: torch.Tensor) -> None:
        held.copy_(value)

    def set_step_count(self, steps: int) -> None:
        for adam in self._adams.values():
            set_adam_steps(adam, steps)

    @property
    def loss_scale(self) -> float:
        return self._scaler.get_scale()

    def set_loss_scale(self, scale: float) -> None:
        self._scaler = torch.amp.GradScaler(
            self._engine.ranks.device.type,
            init_scale=scale,
            growth_interval=LOSS_SCALE_WINDOW,
            enabled=self._engine.dtype == torch.float16,
        )

    def close(self) -> None:
        self._hooks.close()
        for adam in self._adams.values():
            adam.state.clear()
