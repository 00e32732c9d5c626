"""How a job runs a transformers model: the mode that the probe finds, its micro-batches and its hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trainers.batching.batches import Batcher, MicroBatch
from trainers.batching.load_balancing import Costs
from trainers.batching.tokens import TokenFile, training_file
from trainers.engines.base import Engine
from trainers.events import Notice, Report
from trainers.job import TrainJob
from trainers.kernels.linear_attention import missing_kernels
from trainers.modeling.attention import has_varlen
from trainers.modeling.forward import Scores, StepMode, scoring
from trainers.modeling.module_map import map_modules
from trainers.modeling.probe import choose_mode
from trainers.modeling.routing import RouterWatch
from trainers.objectives.base import Predictions, create_objective
from trainers.step_timer import StepTimer
from trainers.stepper import Tally


class Base:
    """A loaded model, which serves one job after another."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.module_map = engine, map_modules(engine.model)
        self.probed: dict[object, tuple[StepMode, str | None]] = {}
        """The probe's findings, for jobs that differ only in their numbers."""


class Passes:
    """Its hooks stay on the model until `cleanup`. The engine's own must be there already."""

    def __init__(
        self, job: TrainJob, base: Base, report: Report, timer: StepTimer, cleanup: ExitStack
    ) -> None:
        self._job, self._base, self._timer = job, base, timer
        self._engine, self._model, self._ranks = base.engine, base.engine.model, base.engine.ranks
        self.train, self.objective = training_file(job), create_objective(job.objective)
        if self._ranks.device.type != "cpu":
            _warn_of_missing_kernels(base.engine, report)
        self.mode = self._probe(report)
        if job.neftune_alpha:  # Each row has noise of its own.
            self.mode = replace(self.mode, shared_prefixes=False)
        self.batcher = self._make_batcher()
        self.routers: RouterWatch | None = None
        self._add_hooks(cleanup)

    @property
    def setup(self) -> dict[str, Any]:
        return {"dtype": str(self._engine.dtype).removeprefix("torch."), **vars(self.mode)}

    def score(
        self, call: Callable[..., Scores], file: TokenFile, rows: Sequence[int], tally: Tally
    ) -> None:
        self._model.eval()
        for micro in self.batcher.batches(file, rows):
            tally.add(
                predictions(micro, Scores(*call(micro.batch, len(tally.sums))), len(tally.sums))
            )

    def _add_hooks(self, cleanup: ExitStack) -> None:
        job, model, module_map = self._job, self._model, self._base.module_map
        if module_map.routers:
            routers = [model.get_submodule(name) for name in module_map.routers]
            self.routers = RouterWatch(routers, model.config, self._ranks, balance=job.train_router)
            cleanup.callback(self.routers.close)
        if job.recompute:
            # The check would meet frozen weights that ZeRO-3 has released and will gather again.
            options = {"use_reentrant": False, "determinism_check": "none"}
            model.gradient_checkpointing_enable(options)
            model.disable_input_require_grads()
            cleanup.callback(model.gradient_checkpointing_disable)
            # The last, as backward frees what they keep before it recomputes any other.
            for name in module_map.layers[::-1][: job.kept_layers]:
                model.get_submodule(name).gradient_checkpointing = False
        dtype, summed, cp = self._engine.dtype, self.objective.token_sum, self._ranks.cp
        cleanup.enter_context(scoring(model, self.mode, dtype, self.routers, summed=summed, cp=cp))
        self._timer.watch(map(model.get_submodule, module_map.layers), cleanup)

    def _make_batcher(self) -> Batcher:
        text, mode, limit = self._model.config.get_text_config(), self.mode, self._job.micro_batch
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
            self._ranks,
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
        files = (self.train, TokenFile(self._job.validation_tokens))
        longest = int(max(file.lengths.max() for file in files))
        dtype, device = self._engine.dtype, self._ranks.device
        lora, probed = self._job.lora, self._base.probed
        if (key := (longest, lora and replace(lora, rank=1, alpha=1))) not in probed:
            sample = self.train.sequence(0).input_ids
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


def predictions(micro: MicroBatch, scores: Scores, copies: int) -> Predictions:
    """With a line for each copy of the batch, if there are several."""
    shape = (copies, -1) if copies > 1 else (-1,)
    return Predictions(micro, scores.log_probs.view(shape), scores.correct.view(shape))


def _warn_of_missing_kernels(engine: Engine, report: Report) -> None:
    """Any node may lack them, and the others would wait for it at every step."""
    for message in sorted(set(filter(None, engine.ranks.gather(missing_kernels(engine.model))))):
        report(Notice(message, warning=True))
