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
)
from trainers.job import OptimizerSpec
from trainers.modeling.forward import Scores


class TorchOptimizer(Optimizer):
    """Trained weights are held in float32: half precision would round most updates away."""

    def __init__(
        self, engine: Engine, trained: Sequence[nn.Parameter], spec: OptimizerSpec
    ) -> None:
        self._engine, self._trained, self._hooks = engine, list(trained), ExitStack()
        # One operation takes many tensors, but only those of one mesh.
        self._parts: dict[object, list[nn.Parameter]] = {}
        for parameter in trained:
            self._parts.setdefault(_mesh(parameter), []).append(parameter)
        self._adams = {mesh: adamw(part, spec) for mesh, part in self._parts.items()}
        self._max_norm = spec.max_grad_norm or math.inf
        self.set_loss_scale(FIRST_LOSS_SCALE)

    def _backward(self, module: nn.Module, batch: Batch, loss: Loss) -> Scores:
        scores = Scores(*module(batch))
        self._scaler.scale(loss(scores)).backward()
        return scores

    def step(self, lr: float) -> float:
        norms = []
        for mesh, part in self._parts.items():
            self._scaler.unscale_(self._adams[mesh])
            gradients = [p.grad for p in part if p.grad is not None]
            norms.append(self._engine.read(nn.utils.get_total_norm(gradients)))
        norm = (total := nn.utils.get_total_norm(norms)).item()
        for mesh, adam in self._adams.items():
            if math.isfinite(norm):
                if norm > self._max_norm:
                    nn.utils.clip_grads_with_norm_(self._parts[mesh], self._max_norm, total)
                for group in adam.param_groups:
                    group["lr"] = lr
                adam.step()
            adam.zero_grad()
        self._scaler.update()
        if self.loss_scale < 1:  # What overflows unscaled has diverged.
            self.set_loss_scale(1.0)
        return norm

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
        return self._adams[_mesh(parameter)].state.get(parameter, {}).get(moment)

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


def _mesh(parameter: nn.Parameter) -> object:
    return getattr(parameter, "device_mesh", None)
