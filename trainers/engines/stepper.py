"""Steps one job's transformers model on DDP, DeepSpeed or FSDP2."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch

from trainers.batching.batches import MicroBatch
from trainers.batching.tokens import TokenFile
from trainers.engines.passes import Base, Passes, predictions
from trainers.engines.train_state import TrainState
from trainers.events import Ready, Report
from trainers.job import TrainJob
from trainers.modeling.adapter import Adapter
from trainers.modeling.coverage import coverage
from trainers.modeling.forward import Scores
from trainers.modeling.module_map import is_within
from trainers.modeling.neftune import EmbeddingNoise
from trainers.modeling.routing import DEFAULT_BALANCE
from trainers.step_timer import StepTimer
from trainers.stepper import Step, StepResult, Tally


class EngineStepper:
    def __init__(self, job: TrainJob, base: Base, report: Report, timer: StepTimer) -> None:
        engine, self._cleanup = base.engine, ExitStack()
        self._job, self._timer, self._model, self.ranks = job, timer, engine.model, engine.ranks
        adapter = self._choose_trained(base)
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = engine.optimizer(trained, job.optimizer)
        self._cleanup.callback(self._optimizer.close)
        self.members = [TrainState(job, engine, adapter, self._optimizer, self._idle_step)]
        self._passes = Passes(job, base, report, timer, self._cleanup)
        self.objective, self._noise = self._passes.objective, None
        if job.neftune_alpha:
            embeddings = self._model.get_input_embeddings()
            self._noise = EmbeddingNoise(embeddings, job.neftune_alpha, job.seed, self._cleanup)
        report(Ready(coverage(self._model, base.module_map) | self._passes.setup))

    def _choose_trained(self, base: Base) -> Adapter | None:
        job, module_map = self._job, base.module_map
        if job.lora is not None:
            device, whole = self.ranks.device, base.engine.read
            adapter = Adapter(
                self._model, job.lora, job.seed, device, whole, start=job.start, divided=True
            )
            self._cleanup.callback(adapter.remove)
            return adapter
        frozen = module_map.other_towers + ([] if job.train_router else module_map.routers)
        for name, weight in self._model.named_parameters():
            weight.requires_grad_(weight.is_floating_point() and not is_within(name, frozen))
        return None

    def step(self, step: Step) -> list[StepResult]:
        optimizer, routers = self._optimizer, self._passes.routers
        weights = (1 / step.denominator, self._balance() / step.tokens)
        while True:
            scale = optimizer.loss_scale
            torch.manual_seed(step.seed)
            totals = self._accumulate(step.rows, *weights)
            grad_norm = optimizer.step(step.rates[0])
            *sums, balance_sum, computed = self.ranks.dp.sum(totals).tolist()
            # An overflow in float16 lowers the scale. The step is taken again, so no row is lost.
            if not (math.isfinite(sums[0]) and optimizer.loss_scale < scale):
                break
        extra = {"computed_tokens": int(computed), **(routers.take_load()[0] if routers else {})}
        if self._job.train_router:
            extra["balance_loss"] = balance_sum / step.tokens
        return [StepResult(sums, grad_norm, extra)]

    def _balance(self) -> float:
        """The weight of the routers' balancing loss, which is zero unless they are trained."""
        own = getattr(self._model.config.get_text_config(), "router_aux_loss_coef", DEFAULT_BALANCE)
        chosen = own if self._job.router_balance is None else self._job.router_balance
        return chosen if self._job.train_router else 0.0

    def _accumulate(
        self, rows: Sequence[int], loss_weight: float, balance_weight: float
    ) -> torch.Tensor:
        """Gives this rank's sums: the objective's, the balancing loss and the positions computed."""
        self._model.train()
        size = len(self.objective.metrics) + 2
        totals = torch.zeros(size, dtype=torch.float64, device=self.ranks.device)

        def loss(micro: MicroBatch, scores: Scores) -> torch.Tensor:
            sums = self.objective.evaluate(predictions(micro, scores, 1))
            # Engines average over the ranks, and the weights already cover the global batch.
            share = 0 if micro.batch.filler else self.ranks.dp_cp.size
            if share:
                totals[:-1] += torch.cat([sums, scores.balance_sum[None]]).detach()
                totals[-1] += micro.batch.input_ids.numel()
            return share * (loss_weight * sums[0] + balance_weight * scores.balance_sum)

        for micro in self._passes.batcher.batches(self._passes.train, rows):
            if self._noise:
                self._noise.expect(self.members[0].progress.step + 1, micro)
            self._optimizer.accumulate(micro.batch, partial(loss, micro), last=micro.last)
            self._timer.tokens += micro.batch.input_ids.numel() // self.ranks.cp.size
        return totals

    def _idle_step(self) -> None:
        self._accumulate([], 0.0, 0.0)
        self._optimizer.step(0.0)
        self._timer.take()  # It is no part of the next step.

    def score(
        self, members: Sequence[int], file: TokenFile, rows: Sequence[int], tally: Tally
    ) -> None:
        self._passes.score(self._model, file, rows, tally)

    def close(self) -> None:
        """Leaves the base as it was loaded."""
        self._cleanup.close()
