"""Everything about a run that can be checked without a worker."""

import json
from dataclasses import dataclass, replace
from functools import partial

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data.preparation import PreparedData, prepare_data
from orchestrator.models.model import Model, open_model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.checks import (
    check_layout,
    has_local_gpus,
    missing_software,
    refuse_missing,
)
from orchestrator.planning.fitting import best_runnable
from orchestrator.planning.layout import Layout
from orchestrator.planning.length import cost_of_cut
from orchestrator.planning.parallel_keys import LAYOUT_KEYS, flow_style, with_layout
from orchestrator.planning.shape import ModelShape, shape_of
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.identity import as_it_began
from orchestrator.runs.record import Record
from orchestrator.runs.tokens import resumed_data
from orchestrator.training.jobs import check_model, check_new_run
from trainers.job import LoraSpec


@dataclass(frozen=True)
class Inputs:
    config: Config
    model: Model
    lora: LoraSpec | None
    shape: ModelShape
    layout: Layout
    data: PreparedData


class Checker:
    """Remembers what it has opened, so that configs which share a model or data pay for it once."""

    def __init__(self) -> None:
        self._models: dict[str, Model] = {}
        self._adapters: dict[str, tuple[LoraSpec | None, ModelShape]] = {}
        self._data: dict[str, PreparedData] = {}
        self._begun: set[str] = set()
        self._sound: set[tuple[str, str]] = set()

    def model(self, config: Config, previous: Record | None) -> Model:
        """The first checks, which need no torch."""
        refuse_missing(missing_software(config))
        if (source := _source(config)) not in self._models:
            same_source = previous and previous.model.path == config.model.path
            commit = previous.model.revision if previous and same_source else None
            self._models[source] = open_model(config, commit)
        return self._models[source]

    def check(self, config: Config, previous: Record | None, folder: RunFolder) -> Inputs:
        """`previous` is the record of the run that this config goes on with."""
        config = as_it_began(config, previous.config) if previous else config
        source, model = _source(config), self.model(config, previous)
        if (
            adapter := source + _key(config, "lora") + str(config.train.router)
        ) not in self._adapters:
            lora = lora_spec(config, model)
            self._adapters[adapter] = lora, shape_of(model.skeleton, lora)
        lora, shape = self._adapters[adapter]
        if config.parallel.engine == "auto" and previous:
            config = with_layout(
                config, {key: getattr(previous.config.parallel, key) for key in LAYOUT_KEYS}
            )
        layout, missing = check_layout(config, model, shape, on_gpu=has_local_gpus(config))
        refuse_missing(missing)
        if (rows := source + _key(config, "data", "seed")) not in self._data:
            if previous:
                data = resumed_data(config, model, previous, folder)
                self._begun.add(rows)
            else:
                data = prepare_data(config, model)
            check_model(config, model, data)
            self._data[rows] = data
        if rows not in self._begun and (adapter, rows) not in self._sound:
            check_new_run(config, model, shape, self._data[rows])
            self._sound.add((adapter, rows))
        return Inputs(config, model, lora, shape, layout, self._data[rows])


def with_chosen_layout(inputs: Inputs, pool: WorkerPool) -> Inputs:
    """Settles `parallel: auto`, which needs the cluster."""
    if inputs.config.parallel.engine != "auto":
        return inputs
    hardware = pool.survey()
    if hardware is None or hardware.memory_gib is None:  # Then only a worker can tell.
        pool.start(Layout(1))
        seen = pool.hardware
        hardware = (
            replace(hardware, memory_gib=seen.memory_gib, on_gpu=seen.on_gpu) if hardware else seen
        )
    data = inputs.data
    cost = partial(cost_of_cut, (data.train, data.validation), inputs.config.data.overlong)
    config = best_runnable(inputs.config, inputs.shape, hardware, data.longest, cost)
    events.say(f"Chose parallel: {flow_style(config)}")
    layout, _ = check_layout(config, inputs.model, inputs.shape)
    return replace(inputs, config=config, layout=layout)


def _source(config: Config) -> str:
    return _key(config, "model") + str(config.parallel.engine == "megatron")


def _key(config: Config, *sections: str) -> str:
    return json.dumps(config.model_dump(mode="json", include=set(sections)), sort_keys=True)
