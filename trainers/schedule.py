"""The learning rate of a step, and when to validate, save and stop. No torch."""

import math
from dataclasses import dataclass

from trainers.events import Ending
from trainers.job import OptimizerSpec


def learning_rate(step: int, steps: int, optimizer: OptimizerSpec) -> float:
    """As transformers' schedulers give it: with a warm-up, step 1 has rate 0."""
    done, kind, floor = step - 1, optimizer.schedule, optimizer.min_lr_ratio
    peak_until = optimizer.warmup_steps
    if kind == "wsd":
        peak_until = max(peak_until, steps - optimizer.decay_steps)
    if done < optimizer.warmup_steps:
        if kind != "wsd":  # Only its warm-up begins at the floor.
            return optimizer.lr * done / optimizer.warmup_steps
        share = done / optimizer.warmup_steps
    elif kind == "constant" or done < peak_until:
        return optimizer.lr
    else:
        progress = (done - peak_until) / max(1, steps - peak_until)
        share = 1 - progress if kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return optimizer.lr * (floor + (1 - floor) * share)


@dataclass
class Progress:
    step: int = 0
    best_step: int | None = None
    best_val_loss: float | None = None
    validations_since_best: int = 0

    def record_validation(self, val_loss: float) -> None:
        if self.best_val_loss is None or val_loss < self.best_val_loss:
            self.best_step, self.best_val_loss = self.step, val_loss
            self.validations_since_best = 0
        else:
            self.validations_since_best += 1


@dataclass(frozen=True)
class Cadence:
    steps: int
    eval_every: int
    patience: int | None = None
    until_step: int | None = None

    def validates(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.steps

    def saves(self, step: int) -> bool:
        # A pause adds no validation: it would change the best step and use up patience.
        return self.validates(step) or step == self.until_step

    def ending(self, progress: Progress) -> Ending | None:
        if progress.step >= self.steps:
            return "completed"
        if self.patience is not None and progress.validations_since_best >= self.patience:
            return "early_stopped"
        if self.until_step is not None and progress.step >= self.until_step:
            return "paused"
        return None
