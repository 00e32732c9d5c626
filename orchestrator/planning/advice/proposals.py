"""The ways to make a job fit that the installed software can run, one of each kind."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from orchestrator.config.loading import load
from orchestrator.config.schema import Config, LoraSection
from orchestrator.errors import InputError
from orchestrator.planning.checks import missing_software
from orchestrator.planning.dividing import divisors
from orchestrator.planning.estimates.speed import step_seconds
from orchestrator.planning.hardware import GIB, Hardware
from orchestrator.planning.megatron.rules import megatron_targets
from orchestrator.planning.parallel_keys import flow_style, with_layout
from orchestrator.planning.plan import ENOUGH_TOKENS_ON_GPU, Plan, make_plan
from orchestrator.planning.shape import Matrix, ModelShape

MOST_WORKERS = 1024
PLAIN_ENGINES = ("ddp", "fsdp", "deepspeed")
"""Simplest first, which wins among those that fit as many GPUs with room to spare."""
# The clouds' GPU machines have at least about this much host memory for each byte on their cards.
HOST_MEMORY_RATIO = 2
OFFLOADS = (
    {"engine": "deepspeed", "zero": 2, "offload_optimizer": "cpu"},
    {"engine": "deepspeed", "zero": 3, "offload_optimizer": "cpu"},
    {"engine": "deepspeed", "zero": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu"},
)


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    remedy: str = "layout"
    overrides: dict[str, str] = field(default_factory=dict)
    """Of keys outside `parallel`."""
    changes_result: bool = False

    def __str__(self) -> str:
        others = " ".join(f"{key}={value}" for key, value in self.overrides.items())
        return f"parallel: {flow_style(self.plan.work.config)}{others and ', with '}{others}"


@dataclass(frozen=True)
class Search:
    config: Config
    shape: ModelShape
    hardware: Hardware
    length: int
    sizes: Sequence[int]
    """The numbers of workers to try, the most welcome first."""

    def proposals(self) -> list[Proposal]:
        """Layouts alone, then what else keeps the result, then what changes it."""
        layouts = self.layouts()
        # Another remedy is worth its price only if it takes no more GPUs than the best layout.
        within = replace(self, sizes=self.sizes[: self._place(layouts[0]) + 1]) if layouts else self
        found = [
            Proposal(plan, changes_result=plan.work.config.parallel.mtp != self.config.parallel.mtp)
            for plan in layouts
        ]
        fewer = replace(within, sizes=within.sizes[:-1]) if layouts else self
        if offloaded := fewer._first("offload"):
            found.append(Proposal(offloaded, "offload"))
        for remedy, overrides in _remedies(self.config, self.shape):
            if plan := within._with(overrides):
                found.append(Proposal(plan, remedy, overrides, remedy != "micro-batch"))
        return sorted(found, key=lambda proposal: proposal.changes_result)

    def layouts(self) -> list[Plan]:
        """The best of each engine. Megatron is offered only where it saves GPUs, or is in use."""
        found = [self._first(engine) for engine in PLAIN_ENGINES]
        plain = sorted(filter(None, found), key=lambda plan: (self._place(plan), plan.tight))
        plain = [plan for plan in plain if self._place(plan) <= self._place(plain[0]) + 1][:2]
        in_use = self.config.parallel.engine == "megatron"
        sizes = self.sizes[: self._place(plain[0]) + in_use] if plain else self.sizes
        megatron = replace(self, sizes=sizes)._first("megatron")
        return [*plain, *filter(None, [megatron])]

    def _place(self, plan: Plan) -> int:
        return self.sizes.index(plan.work.layout.world)

    def _with(self, overrides: dict[str, str]) -> Plan | None:
        """The best layout that these overrides open up."""
        plain = with_layout(self.config, {"engine": "ddp", "workers": 1})
        config = load(plain, [f"{key}={value}" for key, value in overrides.items()])
        config = config.model_copy(update={"parallel": self.config.parallel})
        shape = self.shape if config.lora == self.config.lora else _adapted(self.shape, config)
        best = next(iter(replace(self, config=config, shape=shape).layouts()), None)
        if best is None:
            return None
        unchanged = self.config.model_copy(update={"parallel": best.work.config.parallel})
        with suppress(InputError):
            if make_plan(unchanged, self.shape, self.hardware, self.length).fits:
                return None
        return best

    def _first(self, kind: str) -> Plan | None:
        """The fastest that fits, at the first size at which any does."""
        for workers in self.sizes:
            plans = []
            for choice in self._candidates(kind, workers):
                with suppress(InputError):
                    config = with_layout(self.config, {**choice, "workers": workers})
                    if missing_software(config, self.shape, on_gpu=self.hardware.on_gpu):
                        return None
                    if config.parallel.engine == "megatron":
                        megatron_targets(config)
                    plans.append(make_plan(config, self.shape, self.hardware, self.length))
            if fitting := [plan for plan in plans if plan.fits and _host_suffices(plan)]:
                return min(fitting, key=lambda plan: step_seconds(plan.work, plan.hardware))
        return None

    def _candidates(self, kind: str, workers: int) -> Iterator[dict[str, Any]]:
        """Keys of `parallel`. `kind` is an engine, or "offload"."""
        shape, per_node = self.shape, self.hardware.per_node
        if kind == "offload":
            yield from OFFLOADS
        elif kind == "ddp":
            yield {"engine": kind}
        elif kind == "fsdp" and workers > 1:
            whole_nodes = workers > per_node and workers % per_node == 0
            hybrids = (
                (False, True) if whole_nodes and not self.config.parallel.max_workers else (False,)
            )
            experts = divisors(workers, shape.experts) if shape.standard_experts else [1]
            # Dividing rows is for those that are long, and pays only where attention is divided too.
            most = self.length // ENOUGH_TOKENS_ON_GPU if shape.packs_rows else 1
            contexts = [n for n in divisors(workers, shape.heads) if n <= max(1, most)]
            for hybrid, ep, cp in product(hybrids, experts, contexts):
                yield {"engine": kind, "hybrid": hybrid, "ep": ep, "cp": cp}
        elif kind == "deepspeed" and workers > 1:
            yield {"engine": kind, "zero": 3}
        elif kind == "megatron":
            tensor = [n for n in divisors(workers, shape.heads) if n <= per_node]
            experts = divisors(workers, shape.experts or 1)
            for tp, pp, ep in product(tensor, divisors(workers), experts):
                if tp * pp * ep > 1 and not (workers % (tp * pp) or workers % (ep * pp)):
                    yield {"engine": kind, "tp": tp, "pp": pp, "ep": ep}


def fewest_first(config: Config, hardware: Hardware) -> list[int]:
    """From the config's workers upwards: powers of two within a node, then of whole nodes."""
    first = config.parallel.workers
    most = max(first, hardware.most_workers or MOST_WORKERS)
    within = [2**power for power in range(hardware.per_node.bit_length())]
    sizes = {first, most, *within, *(hardware.per_node * 2**n for n in range(11))}
    return sorted(size for size in sizes if first <= size <= most)


def all_busy_first(config: Config, gpus: int) -> list[int]:
    """All of these GPUs; but those that a step has no row for, only if their memory is needed."""
    busy = min(gpus, config.train.global_batch)
    return sorted({busy, gpus, *(busy * 2**n for n in range(1, 11) if busy * 2**n < gpus)})


def _host_suffices(plan: Plan) -> bool:
    if not plan.work.config.parallel.offload_optimizer:
        return True
    room = HOST_MEMORY_RATIO * (plan.hardware.memory_gib or 0) * GIB
    return plan.hardware.on_gpu and plan.memories[0].host <= room


def _remedies(config: Config, shape: ModelShape) -> Iterator[tuple[str, dict[str, str]]]:
    train, lora = config.train, config.lora
    fixed = {"micro_batch": (train.micro_batch or 1) > 1, "recompute": train.recompute is False}
    if any(fixed.values()):
        yield "micro-batch", {f"train.{key}": "auto" for key, costly in fixed.items() if costly}
    adapter = {} if lora else {"lora.rank": str(LoraSection().rank)}
    if adapter:
        yield "lora", adapter
    # Files that are quantized already cannot be quantized again.
    if not (config.model.quantize or getattr(shape.text_config, "quantization_config", None)):
        yield "qlora", {"model.quantize": "nf4"} | adapter
    if lora and {"all-linear", "attention"} & set(lora.targets) and lora.targets != ["attention"]:
        yield "targets", {"lora.targets": "attention"}


def _adapted(shape: ModelShape, config: Config) -> ModelShape:
    """With `all-linear` in place of a full fine-tune, or `attention` in place of more."""
    assert config.lora is not None
    everywhere = config.lora.targets != ["attention"]

    def adapted(matrix: Matrix) -> Matrix:
        return replace(matrix, adapted=everywhere or (matrix.adapted and matrix.attention))

    layers = (replace(x, matrices=tuple(map(adapted, x.matrices))) for x in shape.layers)
    return replace(shape, layers=tuple(layers))
