"""Plans a recipe and traces the job that the plan gives, in a process of its own."""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.trace.jobs import Peak, trace_answering, trace_training
from orchestrator import InputError, load_config
from orchestrator.config.schema import Config
from orchestrator.models.model import Model, open_model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.checks import check_layout
from orchestrator.planning.generation.plan import plan_generation
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.shape import shape_of
from trainers.job import LoraSpec

USUAL_GPU_MEMORY, USUAL_LENGTH = 80.0, 2048
# Each is a pass through the model. A long prompt fills the cache as well, and sooner.
NEW_TOKENS = 3
OFFLOADED = "not traced: offloaded tensors look like the GPU's"


@dataclass(frozen=True)
class Case:
    recipe: Path
    overrides: list[str]
    length: int | None
    configs: Path | None
    gpu_memory: float | None
    gpus_per_node: int
    linear_kernels: bool
    blind_test: bool


@dataclass(frozen=True)
class Result:
    length: int
    planned: float
    parts: dict[str, float]
    setup: str
    traced: Peak | None = None
    """None for a job that cannot be traced; `setup` then says why."""
    other_ranks: tuple[int, ...] = ()
    """Those that may hold more than rank 0."""


def measure(case: Case) -> Result:
    """Of the fullest rank that is traced."""
    first = _in_own_process(case, 0)
    others = [_in_own_process(case, rank) for rank in first.other_ranks]
    return max([first, *others], key=lambda result: result.traced.size) if others else first


def _in_own_process(case: Case, rank: int) -> Result:
    # A fork has the libraries imported already.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_measure, case, rank).result()


def _measure(case: Case, rank: int) -> Result:
    config = _config_of(case)
    model = open_model(config)
    lora = lora_spec(config, model)
    shape = shape_of(model.skeleton, lora)
    if shape.fused_scan and any(layer.scan for layer in shape.layers):
        raise InputError("mamba-ssm's kernels have no stand-in. Trace where it is not installed.")
    if case.linear_kernels:
        shape = replace(shape, fused_delta_rule=True, fused_convolution=True)
    hardware = Hardware(case.gpu_memory or _gpu_memory(case.recipe), case.gpus_per_node)
    length = case.length or config.data.max_length or USUAL_LENGTH
    plan = make_plan(config, shape, hardware, length)
    with tempfile.TemporaryDirectory() as home:
        if case.blind_test:
            return _blind_test(plan, model, lora, Path(home), rank)
        return _training(plan, model, lora, Path(home))


def _training(plan: Plan, model: Model, lora: LoraSpec | None, home: Path) -> Result:
    work, parallel = plan.work, plan.work.config.parallel
    parts = max(plan.memories, key=lambda memory: memory.total).parts
    result = partial(Result, work.length, plan.peak_bytes, parts)
    if parallel.offload_optimizer or parallel.offload_parameters:
        return result(OFFLOADED)
    if parallel.pp > 1:
        return result("not traced: a pipeline's ranks are not alike")
    if work.megatron:
        check_layout(work.config, model, work.shape, on_gpu=False)
    layers = len(work.shape.layers) - work.kept_layers
    setup = f"{work.rows} at once{f', {layers} layers recomputed' * work.recompute}"
    return result(setup, trace_training(plan, model, lora, home))


def _blind_test(
    training: Plan, model: Model, lora: LoraSpec | None, home: Path, rank: int
) -> Result:
    work = training.work
    new_tokens = work.config.blind_test.max_new_tokens or NEW_TOKENS
    plan = plan_generation(
        work.config, work.shape, training.hardware, work.length, max_new_tokens=new_tokens
    )
    result = partial(Result, work.length, plan.peak_bytes, vars(plan.shares[rank]))
    if plan.offloaded:
        return result(OFFLOADED)
    # The last rank has the head, and those in between differ only in their number of layers.
    others = {plan.ranks_per_copy - 1, plan.stages.index(max(plan.stages))} - {0}
    setup = f"{plan.batch} at once{f', on {plan.ranks_per_copy} GPUs' * bool(others)}"
    return result(setup, trace_answering(plan, work, model, lora, home, rank), tuple(others))


def _config_of(case: Case) -> Config:
    config = load_config(case.recipe, case.overrides)
    if config.parallel.engine == "auto":
        raise InputError("parallel: a trace needs a layout. Give one that `raysft plan` proposes.")
    if config.sweep:  # Its trial with the largest values.
        from orchestrator.tuning.space import Space

        space = Space(config)
        config = space.config_of(space.corners[-1])
    name = config.model.path.lower()
    for folder in sorted(case.configs.iterdir()) if case.configs else ():
        if name.endswith(folder.name.lower().removesuffix("-text")):
            return load_config(config, {"model.path": folder.absolute()})
    return config


def _gpu_memory(recipe: Path) -> float:
    named = re.match(r"#.*?(\d+) GB", recipe.read_text())
    return float(named[1]) if named else USUAL_GPU_MEMORY
