"""The blind test's plan: how many ranks hold a copy of the model, and how many prompts it takes."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.planning.generation.memory import GenerationMemory, Load, StageMemory
from orchestrator.planning.hardware import Footprint, Hardware, in_gib
from orchestrator.planning.shape import ModelShape
from trainers.generation.decoding_rules import last_cut
from trainers.job import PREFILL_TOKENS, EngineSpec

MOST_PROMPTS, ASSUMED_NEW_TOKENS, SHORTEST_CLASS = 32, 256, 64
# With fewer tokens in a pass, a GPU waits for its weights.
LEAST_PREFILL = 256
# The weights are known. What raysft chooses leaves this much room for error in the rest.
MARGIN = 1.25


@dataclass(frozen=True)
class Limits:
    """What a test has learnt from its earlier jobs."""

    stages: tuple[int, ...] = ()
    """The layout that is loaded. It stays while it fits."""
    least_ranks: int = 1
    halvings: int = 0
    """Of each number that is ours to choose."""


@dataclass(frozen=True)
class GenerationPlan(Footprint):
    workers: int
    most_ranks: int
    """That one copy could be spread over."""
    stages: tuple[int, ...]
    """The number of layers on each rank of a copy."""
    load: Load
    shares: tuple[StageMemory, ...]
    hardware: Hardware
    offloaded: bool = False
    """Whether the layers wait off the device, where `parallel.offload_parameters` says."""
    larger_batches: tuple[tuple[int, int], ...] = ()
    """For prompts up to a length, how many fit at once."""

    @property
    def batch(self) -> int:
        """Of the longest prompts, in one copy."""
        return self.load.rows

    @property
    def ranks_per_copy(self) -> int:
        return len(self.stages)

    @property
    def copies(self) -> int:
        return self.workers // self.ranks_per_copy

    @property
    def peak_bytes(self) -> float:
        return max(share.total for share in self.shares)

    @property
    def comfortable(self) -> bool:
        usable = self.hardware.usable_bytes
        needs = (s.weights + max(MARGIN * (s.cache + s.working), s.loading) for s in self.shares)
        return usable is None or max(needs) <= usable

    def engine(self, config: Config) -> EngineSpec:
        pipeline = EngineSpec("pipeline", stages=self.stages)
        if self.offloaded:
            where, path = config.parallel.offload_parameters, config.parallel.nvme_path
            return replace(pipeline, offload_parameters=where, nvme_path=path)
        return pipeline if self.ranks_per_copy > 1 else EngineSpec("ddp")

    def summary(self) -> dict[str, Any]:
        return {
            "workers": self.workers,
            "copies": self.copies,
            "ranks_per_copy": self.ranks_per_copy,
            "batch": self.batch,
            "predicted_memory_gib": in_gib(self.peak_bytes),
        }


def plan_generation(
    config: Config,
    shape: ModelShape,
    hardware: Hardware,
    prompt_length: int,
    *,
    max_new_tokens: int | None = None,
    prompts: int | None = None,
    shared_prefix: int = 0,
    workers: int | None = None,
    limits: Limits | None = None,
) -> GenerationPlan:
    """The fewest ranks for a copy, then the most prompts at once. If nothing fits, what needs least."""
    new_tokens = max_new_tokens or config.blind_test.max_new_tokens or ASSUMED_NEW_TOKENS
    workers = workers or config.blind_test.workers or config.parallel.workers
    limits = limits or Limits()
    search = _Search(config, shape, hardware, workers, prompts, limits)
    rows = config.blind_test.batch or 1
    least = search.least(Load(rows, prompt_length, new_tokens, LEAST_PREFILL, shared_prefix))
    grown = search.grown(least, prompt_length)
    larger, length, rows = [], prompt_length, grown.batch
    while rows < search.most_rows(least) and (length := length // 2) >= SHORTEST_CLASS:
        if (more := search.most_that_fit(grown, length)) > rows:
            larger.append((length, rows := more))
    return replace(grown, larger_batches=tuple(larger))


def after_running_out(plan: GenerationPlan, limits: Limits, config: Config) -> Limits | None:
    """Less at once while that is ours to choose, and then more ranks for a copy."""
    rows = max([plan.batch, *(rows for _, rows in plan.larger_batches)])
    if rows > 1 and config.blind_test.batch is None:
        return replace(limits, halvings=limits.halvings + 1)
    if min(plan.load.prefill_tokens, plan.batch * plan.load.prompt) > LEAST_PREFILL:
        return replace(limits, halvings=limits.halvings + plan.load.prefill_tokens.bit_length())
    return wider(plan)


def wider(plan: GenerationPlan) -> Limits | None:
    """Twice the ranks, as each try loads the model again."""
    ranks = min(plan.most_ranks, 2 * plan.ranks_per_copy)
    return Limits(least_ranks=ranks) if ranks > plan.ranks_per_copy else None


@dataclass
class _Search:
    config: Config
    shape: ModelShape
    hardware: Hardware
    workers: int
    prompts: int | None
    limits: Limits

    def __post_init__(self) -> None:
        self._memory = GenerationMemory(self.config, self.shape, self.hardware)
        self._last_cut = min(last_cut(self.shape.text_config), len(self.shape.layers) - 1)
        self._most_ranks = min(self.workers, self._last_cut + 1)

    def least(self, load: Load) -> GenerationPlan:
        """The layout for the smallest load."""
        stages = self.limits.stages
        if 0 < len(stages) <= self.workers and (kept := self._plan(stages, load)).comfortable:
            return kept
        most = self._most_ranks
        for ranks in range(min(self.limits.least_ranks, most), most + 1):
            if (plan := self._balanced(ranks, load)).comfortable:
                break
        if plan.fits is False and self.config.parallel.offload_parameters:
            return self._balanced(most, load, offloaded=True)
        # Ranks that are too few for another copy would stand idle.
        if (ranks := min(self.workers // plan.copies, most)) > plan.ranks_per_copy:
            options = (plan, self._balanced(ranks, load))
            return max(options, key=lambda option: self.most_that_fit(option, load.prompt))
        return plan

    def grown(self, plan: GenerationPlan, prompt: int) -> GenerationPlan:
        plan, prefill = self._with(plan, rows=self.most_that_fit(plan, prompt)), PREFILL_TOKENS
        while prefill > LEAST_PREFILL and not self._with(plan, prefill_tokens=prefill).comfortable:
            prefill //= 2
        return self._with(plan, prefill_tokens=max(LEAST_PREFILL, prefill >> self.limits.halvings))

    def most_rows(self, plan: GenerationPlan) -> int:
        wanted = self.config.blind_test.batch or MOST_PROMPTS
        return min(wanted, math.ceil(self.prompts / plan.copies)) if self.prompts else wanted

    def most_that_fit(self, plan: GenerationPlan, prompt: int) -> int:
        if self.config.blind_test.batch:
            return self.most_rows(plan)

        def too_many(rows: int) -> bool:
            return not self._with(plan, rows=rows, prompt=prompt).comfortable

        fitting = bisect_left(range(1, self.most_rows(plan) + 1), True, key=too_many)
        return max(1, fitting >> self.limits.halvings)

    def _balanced(self, ranks: int, load: Load, *, offloaded: bool = False) -> GenerationPlan:
        costs = self._memory.layer_costs(load, offloaded=offloaded)
        joined = [*costs[: self._last_cut], sum(costs[self._last_cut :])]
        *stages, _ = balanced_partition(joined, ranks)
        return self._plan((*stages, len(costs) - sum(stages)), load, offloaded=offloaded)

    def _with(self, plan: GenerationPlan, **changes: int) -> GenerationPlan:
        return self._plan(plan.stages, replace(plan.load, **changes), plan.offloaded)

    def _plan(self, stages: tuple[int, ...], load: Load, offloaded: bool = False) -> GenerationPlan:
        if self.prompts:
            copies = self.workers // len(stages)
            load = replace(load, rows=min(load.rows, math.ceil(self.prompts / copies)))
        shares = tuple(self._memory.shares(stages, load, offloaded=offloaded))
        return GenerationPlan(
            self.workers, self._most_ranks, stages, load, shares, self.hardware, offloaded
        )


def balanced_partition(costs: Sequence[float], count: int) -> list[int]:
    """The lengths of `count` runs, none empty, such that the costliest costs least."""
    sums = [0, *accumulate(round(cost) for cost in costs)]

    def ends(limit: int) -> list[int]:
        found = [0]
        for later in reversed(range(count)):
            reach = bisect_left(sums, sums[found[-1]] + limit + 1) - 1
            found.append(min(reach, len(costs) - later))
        return found

    limits = range(max(map(round, costs)), sums[-1] + 1)
    best = ends(limits[bisect_left(limits, True, key=lambda x: ends(x)[-1] == len(costs))])
    return [end - start for start, end in pairwise(best)]
