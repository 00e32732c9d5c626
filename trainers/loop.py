"""The one training loop, for every engine."""

import math
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from trainers.adapter import Adapter
from trainers.anatomy import Anatomy, is_within
from trainers.attention import has_varlen
from trainers.batches import Dealer
from trainers.checkpoints import Checkpoints, element_count
from trainers.coverage import coverage
from trainers.engines.base import Engine
from trainers.events import Measured, Notice, Outcome, Ready, Report, Saved
from trainers.forward import Scores, scoring
from trainers.job import TrainJob
from trainers.order import rows_of_step, steps_per_epoch
from trainers.probe import choose_mode
from trainers.routing import DEFAULT_BALANCE, RouterWatch
from trainers.schedule import Cadence, Progress, learning_rate
from trainers.sizing import choose_micro_batch, peak_bytes
from trainers.tokens import TokenFile

# Gradient and two moments, in float32.
OPTIMIZER_BYTES = 12
VALIDATION_WINDOW = 4096


class Training:
    """One job on a loaded base. All that it puts on the model is undone by `cleanup`."""

    def __init__(
        self, job: TrainJob, engine: Engine, anatomy: Anatomy, report: Report, cleanup: ExitStack
    ) -> None:
        self._job, self._engine, self._report = job, engine, report
        self._model, self._ranks = engine.model, engine.ranks
        self._train = TokenFile(job.train_tokens)
        self._validation = TokenFile(job.validation_tokens)
        longest = int(max(self._train.lengths.max(), self._validation.lengths.max()))

        adapter = self._unfreeze(anatomy, cleanup)
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        setup = coverage(self._model, anatomy)
        self._checkpoints = Checkpoints(job, engine, adapter)
        self._routers = self._watch_routers(anatomy, cleanup)
        engine.start(trained, job.optimizer, adapter.expert_blocks if adapter else ())
        cleanup.callback(engine.finish)

        sample = self._train.sequence(0).input_ids
        mode, slower = choose_mode(self._model, engine.dtype, self._ranks, sample, longest)
        if slower:
            report(Notice(slower, warning=True))
        sharers = self._ranks.size if engine.full and engine.lockstep else 1
        limit, recompute = choose_micro_batch(
            self._model.config,
            engine.dtype,
            self._ranks,
            longest=longest,
            reserved_bytes=OPTIMIZER_BYTES * sum(map(element_count, trained)) // sharers,
            micro_batch=job.micro_batch,
            recompute=job.recompute,
        )
        if recompute:
            # The check would meet frozen weights that ZeRO-3 has released and will gather again.
            options = {"use_reentrant": False, "determinism_check": "none"}
            self._model.gradient_checkpointing_enable(options)
            self._model.disable_input_require_grads()
            cleanup.callback(self._model.gradient_checkpointing_disable)
        cleanup.enter_context(scoring(self._model, mode, engine.dtype, self._routers))
        self._dealer = Dealer(self._ranks, limit, mode.packed, engine.lockstep)
        device = self._ranks.device
        if mode.packed and device.type != "cpu" and not has_varlen(device, engine.dtype, 64):
            report(
                Notice(
                    "No variable-length attention kernel runs here; rows attend one by one.", True
                )
            )
        setup |= {
            "dtype": str(engine.dtype).removeprefix("torch."),
            "packed": mode.packed,
            "chunked_logits": mode.chunked_logits,
            "recompute": recompute,
            "micro_batch_rows": limit.sequences,
            "micro_batch_tokens": limit.tokens,
        }
        report(Ready(setup))

    def _unfreeze(self, anatomy: Anatomy, cleanup: ExitStack) -> Adapter | None:
        job = self._job
        if job.lora is not None:
            adapter = Adapter(
                self._model, job.lora, job.seed, self._ranks.device, self._engine.read
            )
            cleanup.callback(adapter.remove)
            return adapter
        frozen = anatomy.other_towers + ([] if job.train_router else anatomy.routers)
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(parameter.is_floating_point() and not is_within(name, frozen))
        return None

    def _watch_routers(self, anatomy: Anatomy, cleanup: ExitStack) -> RouterWatch | None:
        job, config = self._job, self._model.config
        self._balance = 0.0
        if not anatomy.routers:
            return None
        if job.train_router:
            own = getattr(config.get_text_config(), "router_aux_loss_coef", DEFAULT_BALANCE)
            self._balance = own if job.router_balance is None else job.router_balance
        routers = [self._model.get_submodule(name) for name in anatomy.routers]
        watch = RouterWatch(routers, config, self._ranks, balance=job.train_router)
        cleanup.callback(watch.close)
        return watch

    def run(self) -> Outcome:
        job = self._job
        cadence = Cadence(job.steps, job.eval_every, job.patience, job.until_step)
        if job.from_checkpoint is not None:
            progress = self._checkpoints.restore(job.from_checkpoint, self._idle_step)
        elif not self._validate_and_save(progress := Progress(), cadence):
            return self._outcome("diverged", 0)
        while (ending := cadence.ending(progress)) is None:
            progress.step += 1
            rows = rows_of_step(progress.step, self._train.rows, job.global_batch, job.seed)
            metrics = self._step(progress.step, rows)
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                return self._outcome("diverged", progress.step, tuple(rows))
            self._report(Measured(metrics))
            if not self._validate_and_save(progress, cadence):
                return self._outcome("diverged", progress.step)
        return self._outcome(ending, progress.step)

    def _outcome(self, ending: Any, step: int, rows: tuple[int, ...] = ()) -> Outcome:
        return Outcome(ending, step, max(self._ranks.gather(peak_bytes(self._ranks.device))), rows)

    def _validate_and_save(self, progress: Progress, cadence: Cadence) -> bool:
        """False if the validation loss isn't finite."""
        if cadence.validates(progress.step):
            metrics = self._validate(progress.step)
            if not math.isfinite(metrics["val_loss"]):
                return False
            progress.record_validation(metrics["val_loss"])
            self._report(Measured(metrics))
        if cadence.saves(progress.step):
            self._report(Saved(progress.step, self._checkpoints.save(progress)))
        return True

    def _step(self, step: int, rows: list[int]) -> dict[str, Any]:
        started = time.perf_counter()
        job, train = self._job, self._train
        indices = [index for row in rows for index in train.sequences_of(row)]
        labelled = int(train.labelled_counts[indices].sum())
        tokens = int(train.lengths[indices].sum())
        lr = learning_rate(step, job.steps, job.optimizer)
        while True:
            scale = self._engine.loss_scale
            torch.manual_seed(
                np.random.SeedSequence([job.seed, step, self._ranks.rank]).generate_state(1)[0]
            )
            totals = self._accumulate(indices, 1 / labelled, self._balance / tokens)
            grad_norm = self._engine.step(lr)
            loss_sum, correct, balance_sum = self._ranks.sum(totals).tolist()
            # An overflow in float16 lowers the scale. The step is taken again, so no row is lost.
            if not (math.isfinite(loss_sum) and self._engine.loss_scale < scale):
                break
        metrics = {
            "step": step,
            "loss": loss_sum / labelled,
            "grad_norm": grad_norm,
            "lr": lr,
            "token_accuracy": correct / labelled,
            "epoch": step / steps_per_epoch(train.rows, job.global_batch),
            "tokens": tokens,
            "labelled_tokens": labelled,
        }
        if self._routers is not None:
            metrics |= self._routers.take_load()
        if job.train_router:
            metrics["balance_loss"] = balance_sum / tokens
        return {**metrics, "step_seconds": time.perf_counter() - started}

    def _accumulate(
        self, indices: list[int], loss_weight: float, balance_weight: float
    ) -> torch.Tensor:
        """Returns this rank's sums of loss, right tokens and balancing loss."""
        self._model.train()
        totals = torch.zeros(3, dtype=torch.float64, device=self._ranks.device)
        for dealt in self._dealer.batches(self._train, indices):
            # Engines average over the ranks, and the weights already cover the global batch.
            share = 0 if dealt.batch.filler else self._ranks.size

            def objective(scores: Scores, share: int = share) -> torch.Tensor:
                return share * (loss_weight * scores.loss_sum + balance_weight * scores.balance_sum)

            scores = self._engine.accumulate(dealt.batch, objective, last=dealt.last)
            if share:
                totals += torch.stack(
                    [scores.loss_sum, scores.correct, scores.balance_sum]
                ).detach()
        return totals

    def _idle_step(self) -> None:
        self._accumulate([], 0.0, 0.0)
        self._engine.step(0.0)

    @torch.no_grad()
    def _validate(self, step: int) -> dict[str, Any]:
        started = time.perf_counter()
        self._model.eval()
        file = self._validation
        sums = torch.zeros(2, dtype=torch.float64, device=self._ranks.device)
        rows = labelled = 0
        everything = range(len(file.lengths))
        for first in everything[::VALIDATION_WINDOW]:
            for dealt in self._dealer.batches(file, everything[first : first + VALIDATION_WINDOW]):
                scores = Scores(*self._model(dealt.batch))
                if not dealt.batch.filler:
                    sums += torch.stack([scores.loss_sum, scores.correct])
                    rows += dealt.rows
                    labelled += len(dealt.batch.targets)
        totals = torch.cat([sums, sums.new_tensor([rows, labelled])])
        loss_sum, correct, rows, labelled = self._ranks.sum(totals).tolist()
        return {
            "step": step,
            "val_loss": loss_sum / labelled,
            "val_token_accuracy": correct / labelled,
            "val_samples": int(rows),
            "val_seconds": time.perf_counter() - started,
        }
