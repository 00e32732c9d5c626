"""Steps a transformers model on DDP, DeepSpeed or FSDP2."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from trainers.batching.batches import Dealer
from trainers.batching.load_balancing import Costs
from trainers.batching.tokens import TokenFile
from trainers.checkpoints.saving import Checkpoints
from trainers.engines.base import Engine
from trainers.events import Notice, Ready, Report
from trainers.job import TrainJob
from trainers.kernels.linear_attention import missing_kernels
from trainers.loop import Step, StepResult
from trainers.modeling.adapter import Adapter
from trainers.modeling.attention import has_varlen
from trainers.modeling.coverage import coverage
from trainers.modeling.forward import Scores, StepMode, scoring
from trainers.modeling.module_map import Anatomy, is_within
from trainers.modeling.probe import choose_mode
from trainers.modeling.routing import DEFAULT_BALANCE, RouterWatch
from trainers.schedule import Progress
from trainers.step_timer import OwnWork

Probed = dict[object, tuple[StepMode, str | None]]
"""The probe's findings on one loaded base, for jobs that differ only in their numbers."""


class EngineStepper:
    """One job on a loaded base. All that it puts on the model is undone by `cleanup`."""

    def __init__(
        self,
        job: TrainJob,
        engine: Engine,
        anatomy: Anatomy,
        probed: Probed,
        report: Report,
        work: OwnWork,
        cleanup: ExitStack,
    ) -> None:
        self._job, self._engine, self._work = job, engine, work
        self._model, self._ranks = engine.model, engine.ranks
        self._train = TokenFile(job.train_tokens)

        adapter = self._unfreeze(anatomy, cleanup)
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        covered = coverage(self._model, anatomy)
        self._checkpoints = Checkpoints(job, engine, adapter)
        self._routers = self._watch_routers(anatomy, cleanup)
        engine.start(trained, job.optimizer)
        cleanup.callback(engine.finish)

        if self._ranks.device.type != "cpu":
            _warn_of_missing_kernels(engine, report)
        mode = self._probe(probed, report)
        if job.recompute:
            # The check would meet frozen weights that ZeRO-3 has released and will gather again.
            options = {"use_reentrant": False, "determinism_check": "none"}
            self._model.gradient_checkpointing_enable(options)
            self._model.disable_input_require_grads()
            cleanup.callback(self._model.gradient_checkpointing_disable)
        cleanup.enter_context(scoring(self._model, mode, engine.dtype, self._routers))
        self._dealer = self._make_dealer(mode, anatomy)
        work.watch(map(self._model.get_submodule, anatomy.layers), cleanup)
        dtype = str(engine.dtype).removeprefix("torch.")
        report(Ready({**covered, "dtype": dtype, **vars(mode)}))

    def _make_dealer(self, mode: StepMode, anatomy: Anatomy) -> Dealer:
        text, limit = self._model.config.get_text_config(), self._job.micro_batch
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
        return Dealer(
            self._ranks,
            limit,
            mode.packed,
            self._engine.lockstep,
            least_width=max(rates.values(), default=0),
            shared=mode.shared_prefixes,
            costs=Costs.of(text.hidden_size, len(anatomy.layers), text.vocab_size),
            long_from=rope["original_max_position_embeddings"]
            if rope.get("rope_type") == "longrope"
            else None,
            fewest_passes=self._engine.costly_passes,
        )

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

    def _probe(self, probed: Probed, report: Report) -> StepMode:
        files = (self._train, TokenFile(self._job.validation_tokens))
        longest = int(max(file.lengths.max() for file in files))
        dtype, device = self._engine.dtype, self._ranks.device
        lora = self._job.lora
        if (key := (longest, lora and replace(lora, rank=1, alpha=1))) not in probed:
            sample = self._train.sequence(0).input_ids
            probed[key] = choose_mode(self._model, dtype, self._ranks, sample, longest)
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
        while True:
            scale = self._engine.loss_scale
            torch.manual_seed(step.seed)
            totals = self._accumulate(step.indices, 1 / step.labelled, self._balance / step.tokens)
            grad_norm = self._engine.step(step.lr)
            loss_sum, correct, balance_sum, computed = self._ranks.sum(totals).tolist()
            # An overflow in float16 lowers the scale. The step is taken again, so no row is lost.
            if not (math.isfinite(loss_sum) and self._engine.loss_scale < scale):
                break
        extra = {
            "computed_tokens": int(computed),
            **(self._routers.take_load() if self._routers else {}),
        }
        if self._job.train_router:
            extra["balance_loss"] = balance_sum / step.tokens
        return StepResult(loss_sum, correct, grad_norm, extra)

    def _accumulate(
        self, indices: list[int], loss_weight: float, balance_weight: float
    ) -> torch.Tensor:
        """Returns this rank's sums of loss, right tokens, balancing loss and positions computed."""
        self._model.train()
        totals = torch.zeros(4, dtype=torch.float64, device=self._ranks.device)
        for dealt in self._dealer.batches(self._train, indices):
            # Engines average over the ranks, and the weights already cover the global batch.
            share = 0 if dealt.batch.filler else self._ranks.size

            def objective(scores: Scores, share: int = share) -> torch.Tensor:
                return share * (loss_weight * scores.loss_sum + balance_weight * scores.balance_sum)

            scores = self._engine.accumulate(dealt.batch, objective, last=dealt.last)
            self._work.tokens += dealt.batch.input_ids.numel()
            if share:
                totals[:3] += torch.stack(
                    [scores.loss_sum, scores.correct, scores.balance_sum]
                ).detach()
                totals[3] += dealt.batch.input_ids.numel()
        return totals

    def score(self, file: TokenFile, indices: range) -> torch.Tensor:
        self._model.eval()
        sums = torch.zeros(2, dtype=torch.float64, device=self._ranks.device)
        rows = labelled = 0
        for dealt in self._dealer.batches(file, indices):
            scores = Scores(*self._model(dealt.batch))
            if not dealt.batch.filler:
                sums += torch.stack([scores.loss_sum, scores.correct])
                rows += dealt.rows
                labelled += len(dealt.batch.targets)
        return torch.cat([sums, sums.new_tensor([rows, labelled])])

    def save(self, progress: Progress) -> Callable[[], Path]:
        return self._checkpoints.save(progress)

    def restore(self, folder: Path) -> Progress:
        def idle_step() -> None:
            self._accumulate([], 0.0, 0.0)
            self._engine.step(0.0)

        progress = self._checkpoints.restore(folder, idle_step)
        self._work.take()  # The idle step is no part of the next one.
        return progress


def _warn_of_missing_kernels(engine: Engine, report: Report) -> None:
    """Any node may lack them, and the others would wait for it at every step."""
    for message in sorted(set(filter(None, engine.ranks.gather(missing_kernels(engine.model))))):
        report(Notice(message, warning=True))
