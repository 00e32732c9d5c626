"""The one training loop, for every engine: it steps, validates, saves and stops."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from trainers.batching.order import rows_of_step, steps_per_epoch
from trainers.batching.tokens import TokenFile
from trainers.distributed.ranks import Ranks
from trainers.events import Ending, Measured, Outcome, PauseAsked, Report, Saved
from trainers.job import TrainJob
from trainers.memory_use import peak_bytes
from trainers.out_of_memory import explained
from trainers.schedule import Cadence, Progress, learning_rate

VALIDATION_WINDOW = 4096


@dataclass(frozen=True)
class Step:
    file: TokenFile
    indices: list[int]
    """The sequences of the global batch."""
    lr: float
    seed: int
    """Of this step on this rank, for dropout."""

    @property
    def labelled(self) -> int:
        return int(self.file.labelled_counts[self.indices].sum())

    @property
    def tokens(self) -> int:
        return int(self.file.lengths[self.indices].sum())


@dataclass(frozen=True)
class StepResult:
    """Over all ranks."""

    loss_sum: float
    correct: float
    grad_norm: float
    extra: dict[str, Any] = field(default_factory=dict)


class Stepper(Protocol):
    """A model that is ready to train. Every method is a collective."""

    def step(self, step: Step) -> StepResult: ...

    def score(self, file: TokenFile, indices: range) -> torch.Tensor:
        """This rank's part of: summed loss, right tokens, rows, labelled tokens."""

    def save(self, progress: Progress) -> Callable[[], Path]:
        """Gives the rest of the saving, which may run beside the next steps."""

    def restore(self, folder: Path) -> Progress: ...


class Loop:
    def __init__(self, job: TrainJob, ranks: Ranks, stepper: Stepper, report: Report) -> None:
        self._job, self._ranks, self._stepper, self._report = job, ranks, stepper, report
        self._train = TokenFile(job.train_tokens)
        self._validation = TokenFile(job.validation_tokens)
        self._cadence = Cadence(job.steps, job.eval_every, job.patience, job.until_step)
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def run(self, pause_asked: PauseAsked) -> Outcome:
        with explained(self._job, self._ranks.device, "training"):
            return self._run(pause_asked)

    def _run(self, pause_asked: PauseAsked) -> Outcome:
        job = self._job
        if job.from_checkpoint is not None:
            progress = self._stepper.restore(job.from_checkpoint)
        elif not self._validate_and_save(progress := Progress()):
            return self._outcome("diverged", 0)
        while (ending := self._cadence.ending(progress)) is None:
            progress.step += 1
            rows = rows_of_step(progress.step, self._train.rows, job.global_batch, job.seed)
            metrics = self._step(progress.step, rows)
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                return self._outcome("diverged", progress.step, tuple(rows))
            self._report(Measured(metrics))
            overdue = time.monotonic() - self._saved_at > (job.save_seconds or math.inf)
            pausing, overdue = self._ranks.any(pause_asked(), overdue)
            if pausing:
                self._cadence = replace(self._cadence, until_step=progress.step)
            if not self._validate_and_save(progress, overdue):
                return self._outcome("diverged", progress.step)
        return self._outcome(ending, progress.step)

    def _outcome(self, ending: Ending, step: int, rows: tuple[int, ...] = ()) -> Outcome:
        self._wait_for_save()
        self._writer.shutdown()
        return Outcome(ending, step, max(self._ranks.gather(peak_bytes(self._ranks.device))), rows)

    def _validate_and_save(self, progress: Progress, overdue: bool = False) -> bool:
        """False if the validation loss isn't finite."""
        if self._cadence.validates(progress.step):
            known = self._job.base_validation if progress.step == 0 else None
            metrics = {**known, "val_seconds": 0.0} if known else self._validate(progress.step)
            if not math.isfinite(metrics["val_loss"]):
                return False
            progress.record_validation(metrics["val_loss"])
            self._report(Measured(metrics))
        if overdue or self._cadence.saves(progress.step):
            self._wait_for_save()
            step, finish = progress.step, self._stepper.save(progress)
            self._writing = self._writer.submit(lambda: self._report(Saved(step, finish())))
            self._saved_at = time.monotonic()
        elif self._writing and self._writing.done():
            self._wait_for_save()
        return True

    def _wait_for_save(self) -> None:
        """Raises what went wrong in it."""
        if self._writing:
            self._writing.result()
        self._writing = None

    def _step(self, number: int, rows: list[int]) -> dict[str, Any]:
        started = time.perf_counter()
        job, train = self._job, self._train
        seed = np.random.SeedSequence([job.seed, number, self._ranks.rank]).generate_state(1)[0]
        indices = [index for row in rows for index in train.sequences_of(row)]
        step = Step(train, indices, learning_rate(number, job.steps, job.optimizer), int(seed))
        result = self._stepper.step(step)
        return {
            "step": number,
            "loss": result.loss_sum / step.labelled,
            "grad_norm": result.grad_norm,
            "lr": step.lr,
            "token_accuracy": result.correct / step.labelled,
            "epoch": number / steps_per_epoch(train.rows, job.global_batch),
            "tokens": step.tokens,
            "labelled_tokens": step.labelled,
            **result.extra,
            "memory_gib": peak_bytes(self._ranks.device) / 2**30,
            "step_seconds": time.perf_counter() - started,
        }

    @torch.no_grad()
    def _validate(self, step: int) -> dict[str, Any]:
        started = time.perf_counter()
        everything = range(len(self._validation.lengths))
        with explained(self._job, self._ranks.device, "validating"):
            parts = [
                self._stepper.score(self._validation, everything[first : first + VALIDATION_WINDOW])
                for first in everything[::VALIDATION_WINDOW]
            ]
        loss_sum, correct, rows, labelled = self._ranks.sum(torch.stack(parts).sum(0)).tolist()
        return {
            "step": step,
            "val_loss": loss_sum / labelled,
            "val_token_accuracy": correct / labelled,
            "val_samples": int(rows),
            "val_seconds": time.perf_counter() - started,
        }
