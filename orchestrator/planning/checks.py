"""The checks that `plan` and `train` share."""

from contextlib import suppress
from importlib.util import find_spec

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from orchestrator.planning.layout import Layout
from orchestrator.planning.layout_rules import layout_of
from orchestrator.planning.megatron import rules, software
from orchestrator.planning.shape import ModelShape


def check_layout(
    config: Config, model: Model, shape: ModelShape, *, on_gpu: bool = False
) -> tuple[Layout, list[str]]:
    """The layout, and the software that it lacks."""
    layout = layout_of(config, shape)
    if config.parallel.engine == "megatron":
        rules.megatron_targets(config)
        software.check_pass_through(config)
        if doubt := rules.check_mtp(config.parallel.mtp, shape, model.spec.folder):
            events.warn(doubt)
        if "auto_map" in model.settings and not config.model.trust_remote_code:
            raise InputError(
                "model.trust_remote_code: this model brings its own code, which ms-swift always "
                "runs. Set it to true to allow that, or use another engine."
            )
    return layout, missing_software(config, shape, on_gpu=on_gpu)


def elastic_layouts(config: Config, shape: ModelShape) -> list[Layout]:
    """The legal ones above the smallest, up to one row of a step for each replica."""
    parallel, layouts = config.parallel, []
    step = layout_of(config, shape).replica
    for workers in range(parallel.workers + step, (parallel.max_workers or 0) + 1, step):
        with suppress(InputError):
            layouts.append(layout_of(with_workers(config, workers), shape))
    return [layout for layout in layouts if layout.dense_dp <= config.train.global_batch]


def with_workers(config: Config, workers: int) -> Config:
    parallel = config.parallel.model_copy(update={"workers": workers})
    return config.model_copy(update={"parallel": parallel})


def missing_software(
    config: Config, shape: ModelShape | None = None, *, on_gpu: bool = False
) -> list[str]:
    engine = config.parallel.engine
    needs = (
        (engine == "deepspeed", "parallel.engine=deepspeed", "deepspeed", "deepspeed"),
        (config.model.quantize is not None, "model.quantize", "bitsandbytes", "qlora"),
        (config.train.optimizer == "adamw_8bit", "train.optimizer", "bitsandbytes", "qlora"),
    )
    missing = [
        f"{key} needs {module}. Install raysft with its `{extra}` extra."
        for needed, key, module, extra in needs
        if needed and find_spec(module) is None
    ]
    if shape and engine == "megatron":
        missing += software.missing_software(config, shape, on_gpu=on_gpu)
    return missing


def refuse_missing(missing: list[str]) -> None:
    if missing:
        raise InputError("\n".join(missing))


def check_nodes(layout: Layout, node_size: int) -> None:
    if layout.block(node_size) > node_size:
        raise InputError(
            f"parallel.tp: a tensor-parallel group of {layout.block(node_size)} must share a node, and "
            f"the largest holds {node_size} workers. Lower it, and raise parallel.pp or parallel.ep."
        )
