"""Steps a transformers model on DDP, DeepSpeed or FSDP2."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from trainers.batching.batches import Batcher, MicroBatch
from trainers.batching.load_balancing import Costs
from trainers.batching.tokens import TokenFile
from trainers.engines.base import Engine
from trainers.engines.saving import Checkpoints
from trainers.engines.train_state import TrainState
from trainers.events import Notice, Ready, Report
from trainers.job import TrainJob
from trainers.kernels.linear_attention import missing_kernels
from trainers.modeling.attention import has_varlen
from trainers.modeling.coverage import coverage
from trainers.modeling.forward import Scores, StepMode, scoring
from trainers.modeling.module_map import map_modules
from trainers.modeling.probe import choose_mode
from trainers.modeling.routing import DEFAULT_BALANCE, RouterWatch
from trainers.objectives.base import Predictions, create_objective
from trainers.schedule import Progress
from trainers.step_timer import StepTimer
from trainers.stepper import Step, StepResult


class Base:
    """A loaded model. The jobs that are open on it take turns."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.module_map = engine, map_modules(engine.model)
        self.probed: dict[object, tuple[StepMode, str | None]] = {}
        """The probe's findings, for jobs that differ only in their numbers."""
        self.user: EngineStepper | None = None
        """The job whose adapter and hooks are on the model."""


class EngineStepper:
    """One job on a base. Whenever it runs the model, its own adapter is on it and no other."""

    def __init__(self, job: TrainJob, base: Base, report: Report, timer: StepTimer) -> None:
        self._job, self._base, self._timer = job, base, timer
        self._engine, self._model, self.ranks = base.engine, base.engine.model, base.engine.ranks
        self._train = TokenFile(job.train_tokens)
        self.objective = create_objective(job.objective)

        self._claim_base()
        self._state = TrainState(job, base.engine, base.module_map)
        self._checkpoints = Checkpoints(job, base.engine, self._state)
        if self.ranks.device.type != "cpu":
            _warn_of_missing_kernels(base.engine, report)
        self._mode = self._probe(report)
        self._batcher = self._make_batcher()
        self._add_hooks()
        dtype = str(base.engine.dtype).removeprefix("torch.")
        report(
            Ready({**coverage(self._model, base.module_map), "dtype": dtype, **vars(self._mode)})
        )

    @property
    def progress(self) -> Progress:
        return self._state.progress

    def _claim_base(self) -> None:
        if (other := self._base.user) is not None:
            if other._state.adapter is None or not self._engine.several_optimizers:
                raise RuntimeError("This base trains one job at a time; close the other first.")
            other._hooks.close()
            other._state.adapter.remove()
        self._base.user = self

    def _take_turn(self) -> None:
        if self._base.user is not self:
            assert self._state.adapter is not None
            self._claim_base()
            self._state.adapter.attach()
            self._add_hooks()

    def _add_hooks(self) -> None:
        job, model, module_map = self._job, self._model, self._base.module_map
        self._hooks, self._routers = ExitStack(), None
        if module_map.routers:
            routers = [model.get_submodule(name) for name in module_map.routers]
            self._routers = RouterWatch(routers, model.config, self.ranks, balance=job.train_router)
            self._hooks.callback(self._routers.close)
        if job.recompute:
            # The check would meet frozen weights that ZeRO-3 has released and will gather again.
            options = {"use_reentrant": False, "determinism_check": "none"}
            model.gradient_checkpointing_enable(options)
            model.disable_input_require_grads()
            self._hooks.callback(model.gradient_checkpointing_disable)
        dtype, summed = self._engine.dtype, self.objective.token_sum
        self._hooks.enter_context(scoring(model, self._mode, dtype, self._routers, summed=summed))
        self._timer.watch(map(model.get_submodule, module_map.layers), self._hooks)

    def _make_batcher(self) -> Batcher:
        text, mode, limit = self._model.config.get_text_config(), self._mode, self._job.micro_batch
        if not mode.chunked_logits and limit.sequences is None:  # The plan counted on chunks.
            limit = replace(limit, sequences=1)
        if mode.packed and getattr(text, "attn_temperature_tuning", False):
            # Beyond this, Llama 4 scales attention by a token's place in the packed row.
            limit = replace(
                limit, tokens=min(limit.tokens or text.floor_scale, text.floor_scale - 1)
            )
        rope = getattr(text, "rope_parameters", None) or {}
        # DeepSeek V4 skips its compressors on short rows, and every rank must have the same gradients.
        rates = getattr(text, "compress_rates", None) or {}
        return Batcher(
            self.ranks,
            limit,
            packed=mode.packed,
            lockstep=self._engine.lockstep,
            whole_rows=not self.objective.token_sum,
            least_width=max(rates.values(), default=0),
            shared=mode.shared_prefixes,
            costs=Costs.of(text.hidden_size, len(self._base.module_map.layers), text.vocab_size),
            long_from=rope["original_max_position_embeddings"]
            if rope.get("rope_type") == "longrope"
            else None,
            fewest_passes=self._engine.costly_passes,
        )

    def _probe(self, report: Report) -> StepMode:
        files = (self._train, TokenFile(self._job.validation_tokens))
        longest = int(max(file.lengths.max() for file in files))
        dtype, device = self._engine.dtype, self.ranks.device
        lora, probed = self._job.lora, self._base.probed
        if (key := (longest, lora and replace(lora, rank=1, alpha=1))) not in probed:
            sample = self._train.sequence(0).input_ids
            probed[key] = choose_mode(self._model, dtype, self.ranks, sample, longest)
        mode, slower = probed[key]
        if mode.packed and device.type != "cpu":
            text = self._model.config.get_text_config()
            width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
            if not has_varlen(device, dtype, width):
                slower = "No variable-length attention kernel runs here; rows attend one by one."
        if slower:
            report(Notice(slower, warning=True))
        return mode

    def step(self, step: Step) -> StepResult:
        self._take_turn()
        optimizer = self._state.optimizer
        weights = (1 / step.denominator, self._balance() / step.tokens)
        while True:
            scale = optimizer.loss_scale
            torch.manual_seed(step.seed)
            totals = self._accumulate(step.rows, *weights)
            grad_norm = optimizer.step(step.lr)
            *sums, balance_sum, computed = self.ranks.dp.sum(totals).tolist()
            # An overflow in float16 lowers the scale. The step is taken again, so no row is lost.
            if not (math.isfinite(sums[0]) and optimizer.loss_scale < scale):
                break
        extra = {
            "computed_tokens": int(computed),
            **(self._routers.take_load() if self._routers else {}),
        }
        if self._job.train_router:
            extra["balance_loss"] = balance_sum / step.tokens
        return StepResult(sums, grad_norm, extra)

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
        totals = self._zeros(spare=2)

        def loss(micro: MicroBatch, scores: Scores) -> torch.Tensor:
            sums = self._evaluate(micro, scores)
            # Engines average over the ranks, and the weights already cover the global batch.
            share = 0 if micro.batch.filler else self.ranks.dp.size
            if share:
                totals[:-1] += torch.cat([sums, scores.balance_sum[None]]).detach()
                totals[-1] += micro.batch.input_ids.numel()
            return share * (loss_weight * sums[0] + balance_weight * scores.balance_sum)

        for micro in self._batcher.batches(self._train, rows):
            self._state.optimizer.accumulate(micro.batch, partial(loss, micro), last=micro.last)
            self._timer.tokens += micro.batch.input_ids.numel()
        return totals

    def score(self, file: TokenFile, rows: range) -> torch.Tensor:
        self._take_turn()
        self._model.eval()
        totals = self._zeros(spare=1)
        for micro in self._batcher.batches(file, rows):
            scores = Scores(*self._model(micro.batch))
            if not micro.batch.filler:
                totals[:-1] += self._evaluate(micro, scores)
                totals[-1] += micro.rows
        return totals

    def _evaluate(self, micro: MicroBatch, scores: Scores) -> torch.Tensor:
        return self.objective.evaluate(Predictions(micro, scores.log_probs, scores.correct))

    def _zeros(self, spare: int) -> torch.Tensor:
        size = len(self.objective.metrics) + spare
        return torch.zeros(size, dtype=torch.float64, device=self.ranks.device)

    def save(self) -> Callable[[], Path]:
        self._take_turn()
        return self._checkpoints.save()

    def restore(self, folder: Path) -> None:
        def idle_step() -> None:
            self._accumulate([], 0.0, 0.0)
            self._state.optimizer.step(0.0)

        self._take_turn()
        self._checkpoints.restore(folder, idle_step)
        self._timer.take()  # The idle step is no part of the next one.

    def close(self) -> None:
        """Leaves the base as it was loaded."""
        self._take_turn()
        self._hooks.close()
        self._state.close()
        self._base.user = None


def _warn_of_missing_kernels(engine: Engine, report: Report) -> None:
    """Any node may lack them, and the others would wait for it at every step."""
    for message in sorted(set(filter(None, engine.ranks.gather(missing_kernels(engine.model))))):
        report(Notice(message, warning=True))
