"""Everything about a run that can be checked without a worker."""

import json
from dataclasses import dataclass, field, replace
from functools import partial

from orchestrator.config.schema import Config
from orchestrator.data.preparation import PreparedData, prepare_data, reasons_not_to_train
from orchestrator.errors import InputError
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.models.model import Model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.advice.length import Cost, cost_of_cut
from orchestrator.planning.checks import check_layout, missing_software, refuse_missing
from orchestrator.planning.layout import Layout
from orchestrator.planning.megatron.rules import check_mtp
from orchestrator.planning.parallel_keys import LAYOUT_KEYS, with_layout
from orchestrator.planning.quantized_files import check_quantized_files
from orchestrator.planning.shape import ModelShape, shape_of
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.identity import as_it_began, with_inherited
from orchestrator.runs.lineage import Lineage
from orchestrator.runs.parts import Schedule, TrainingAnswers
from orchestrator.runs.record import Record
from orchestrator.runs.tokens import resumed_data
from orchestrator.training.starting import Opened, open_start, refuse_for_megatron
from trainers.job import LoraSpec


@dataclass(frozen=True)
class Inputs:
    config: Config
    model: Model
    lora: LoraSpec | None
    shape: ModelShape
    layout: Layout
    data: PreparedData
    lineage: Lineage = field(default_factory=Lineage)
    schedule: Schedule | None = None
    """The one that it began with, if it has begun."""

    @property
    def lora_rank(self) -> int:
        """0 for a full fine-tune."""
        return self.lora.rank if self.lora else 0

    @property
    def cost_of_cut(self) -> Cost:
        splits = (self.data.train, self.data.validation)
        return partial(cost_of_cut, splits, self.config.data.overlong)

    def new_evaluator(self) -> Evaluator | None:
        """None if there is no test set."""
        if not (data := self.data).test:
            return None
        seen = [data.train.tokens, data.validation.tokens, *self.lineage.tokens.values()]
        return Evaluator(self.config, self.model, data.test, TrainingAnswers.of(data.train), seen)


class Checker:
    """Remembers what it has opened, so that configs which share a model or data pay for it once."""

    def __init__(self, *, rehearsing: bool = False) -> None:
        """A rehearsal needs neither the weights nor what only GPUs need."""
        self._rehearsing = rehearsing
        self._starts: dict[str, Opened] = {}
        self._adapters: dict[str, tuple[LoraSpec | None, ModelShape]] = {}
        self._data: dict[str, PreparedData] = {}
        self._begun: set[str] = set()
        self._sound: set[tuple[str, str]] = set()

    def check(self, config: Config, previous: Record | None, folder: RunFolder) -> Inputs:
        """`previous` is the record of the run that this config goes on with."""
        config = as_it_began(config, previous.config) if previous else config
        refuse_missing(missing_software(config))
        opened = self._start(config, previous, folder)
        model, lineage = opened.model, opened.lineage
        if config.model.adapter:
            config = with_inherited(config, opened.config)
            refuse_missing(missing_software(config))
        check_quantized_files(config, model)
        if (adapter := _key(config, "lora") + str(config.train.router)) not in self._adapters:
            lora = lora_spec(config, model)
            if lora and lineage.spec:
                free = ("alpha", "rslora", "dropout", "plus_ratio")
                lora = replace(lineage.spec, **{name: getattr(lora, name) for name in free})
            self._adapters[adapter] = lora, shape_of(model.skeleton, lora)
        lora, shape = self._adapters[adapter]
        if config.parallel.engine == "auto" and previous:
            chosen = {key: getattr(previous.config.parallel, key) for key in LAYOUT_KEYS}
            config = with_layout(config, chosen)
        on_gpu = not self._rehearsing and _has_local_gpus(config)
        layout, missing = check_layout(config, model, shape, on_gpu=on_gpu)
        refuse_missing(missing)
        if lineage.adapter and config.parallel.engine == "megatron":
            refuse_for_megatron(lineage.adapter)
        if (
            rows := _key(config, "data", "seed") + str((config.paired, config.validates))
        ) not in self._data:
            if previous:
                data = resumed_data(config, model, previous, folder)
                self._begun.add(rows)
            else:
                data = prepare_data(config, model)
            _check_vocabulary(model, data)
            self._data[rows] = data
        inputs = Inputs(
            config,
            model,
            lora,
            shape,
            layout,
            self._data[rows],
            lineage,
            previous.schedule if previous else None,
        )
        # A run that has begun goes on to its own curve, whatever has been learnt since.
        if rows not in self._begun and (adapter, rows) not in self._sound:
            self._check_new_run(inputs)
            self._sound.add((adapter, rows))
        return inputs

    def _start(self, config: Config, previous: Record | None, folder: RunFolder) -> Opened:
        if (source := _key(config, *["lora"] * bool(config.model.adapter))) not in self._starts:
            self._starts[source] = open_start(config, (folder, previous) if previous else None)
        return self._starts[source]

    def _check_new_run(self, inputs: Inputs) -> None:
        reasons = reasons_not_to_train(inputs.config, inputs.model, inputs.data)
        doubt = check_mtp(inputs.config.parallel.mtp, inputs.shape, inputs.model.spec.folder)
        if doubt and not self._rehearsing:
            reasons.append(doubt)
        if reasons:
            raise InputError("\n".join(reasons))


def _check_vocabulary(model: Model, data: PreparedData) -> None:
    vocabulary = model.skeleton.get_input_embeddings().weight.shape[0]
    if (highest := max(split.counts.highest_token for split in data.splits)) >= vocabulary:
        raise InputError(
            f"model.path: the tokenizer gives token {highest}, and the model has only {vocabulary} "
            "embeddings. Check that they belong together."
        )


def _has_local_gpus(config: Config) -> bool:
    """A head without GPUs may lack their libraries by design; there, the workers check their own."""
    import torch

    return config.parallel.device != "cpu" and torch.cuda.device_count() > 0


def _key(config: Config, *sections: str) -> str:
    """Equal for configs that open the same model, and agree in these sections."""
    settings = config.model_dump(mode="json", include={"model", *sections})
    return json.dumps([settings, config.parallel.engine == "megatron"], sort_keys=True)
