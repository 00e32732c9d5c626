"""Steps the members of a shared job. Their adapters are whole on every rank, whatever the engine."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenFile
from trainers.engines.passes import Base, Passes, predictions
from trainers.engines.train_state import TrainState
from trainers.events import Ready, Report, WorkerError
from trainers.job import TrainJob
from trainers.modeling.adapter import Adapter
from trainers.modeling.coverage import coverage
from trainers.modeling.forward import Scores
from trainers.modeling.probe import PROBE_LENGTHS
from trainers.sharing.layers import StackedLayers
from trainers.sharing.stack import Line, Stack
from trainers.step_timer import StepTimer
from trainers.stepper import Step, StepResult, Tally


class SharedStepper:
    def __init__(
        self, jobs: Sequence[TrainJob], base: Base, report: Report, timer: StepTimer
    ) -> None:
        engine, self._cleanup = base.engine, ExitStack()
        self._jobs, self._timer, self._model, self.ranks = jobs, timer, engine.model, engine.ranks
        if engine.dtype == torch.float16:
            raise WorkerError("In float16, each trial needs a loss scale of its own.")
        specs = [job.lora for job in jobs if job.lora]
        self.members: list[TrainState] = []
        self._scales, covered = [], []
        for number, (job, lora) in enumerate(zip(jobs, specs, strict=True)):
            # PEFT gives each its first values, its tensors' names and its config.
            adapter = Adapter(
                self._model, lora, job.seed, self.ranks.device, engine.read, start=job.start
            )
            covered.append(coverage(self._model, base.module_map))
            adapter.remove()
            if number == 0:
                rank = max(spec.rank for spec in specs)
                self.stack = Stack(adapter.layers, rank, len(jobs), self.ranks.device)
            line = Line(self.stack, number, adapter)
            self._scales.append(line.scale)
            self.members.append(TrainState(job, engine, adapter, line))
        self._call = engine.frozen(self._cleanup)
        self._passes = Passes(replace(jobs[0], kept_layers=0), base, report, timer, self._cleanup)
        self.objective = self._passes.objective
        self._layers = StackedLayers(
            self._model, self.stack.targets, specs[0].dropout, self._cleanup
        )
        self._probe()
        for number, own in enumerate(covered):
            report(Ready(own | self._passes.setup, member=number))

    @torch.no_grad()
    def _probe(self) -> None:
        """A member that has diverged must leave its neighbour as it is, on either side."""
        train, mode = self._passes.train, self._passes.mode
        sequence = train.sequence(0).head(max(PROBE_LENGTHS))
        sequence.labelled[1:] = True
        batch = Batch([sequence] * 2, self.ranks.device, packed=mode.packed, cp=self.ranks.cp)
        self._model.eval()
        self._layers.factors = self.stack.factors(self.stack.bring_forward([0]).expand(3, -1))
        self._layers.scales = torch.tensor([torch.nan, 0, torch.nan], device=self.ranks.device)
        between = self._call(batch, 3)[0].view(3, -1)[1]
        if not all(self.ranks.gather(bool(between.isfinite().all()))):
            raise WorkerError(
                "This model mixes the rows of a batch, so one trial would spoil another."
            )

    def _select(self, members: Sequence[int]) -> torch.Tensor:
        scales = torch.tensor([self._scales[member] for member in members])
        self._layers.scales = scales.to(self.ranks.device, non_blocking=True)
        return self.stack.bring_forward(members)

    def step(self, step: Step) -> list[StepResult]:
        members, passes, copies = list(step.rates), self._passes, len(step.rates)
        weights = self._select(members).detach().requires_grad_()
        tally, computed = Tally(self.objective, copies, 0, self.ranks.device), 0
        self._model.train()
        torch.manual_seed(step.seed)
        for micro in passes.batcher.batches(passes.train, step.rows):
            self._layers.factors = self.stack.factors(weights)
            sums = tally.add(predictions(micro, Scores(*self._call(micro.batch, copies)), copies))
            (sums[..., 0].sum() / step.denominator).backward()
            self._timer.tokens += copies * micro.batch.input_ids.numel() // self.ranks.cp.size
            computed += 0 if micro.batch.filler else micro.batch.input_ids.numel()
        self._layers.factors = ()
        assert weights.grad is not None
        specs = [self._jobs[member].optimizer for member in members]
        number = self.members[members[0]].progress.step + 1
        norms = self.stack.update(
            self.ranks.dp_cp.sum(weights.grad), specs, [*step.rates.values()], number
        )
        totals = torch.cat([tally.sums, torch.full_like(tally.rows, computed)], 1)
        lines = torch.cat([self.ranks.dp.sum(totals), norms[:, None]], 1).tolist()
        loads = passes.routers.take_load() if passes.routers else [{}] * copies
        return [
            StepResult(sums, norm, {"computed_tokens": int(tokens), **load})
            for (*sums, tokens, norm), load in zip(lines, loads, strict=True)
        ]

    def score(
        self, members: Sequence[int], file: TokenFile, rows: Sequence[int], tally: Tally
    ) -> None:
        self._layers.factors = self.stack.factors(self._select(members))
        self._passes.score(self._call, file, rows, tally)

    def close(self) -> None:
        """Leaves the base as it was loaded."""
        self._cleanup.close()
