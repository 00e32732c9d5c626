"""What a run delivered, and the base that it belongs to: where `eval`, `chat` and `export` start."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.environment import REDACTED
from orchestrator.config.loading import ADAPTER_CONFIG, load, parse_overrides
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.models.fingerprints import tokenizer_fingerprint
from orchestrator.models.model import GENERATION_FILE, Model, open_model
from orchestrator.runs.delivery import usable_result
from orchestrator.runs.endings import explain_nothing_learnt
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.record import Record
from orchestrator.templates.chat_template import ChatTemplate

# PEFT applies these to an adapter whose tensors are unchanged, and raysft would not.
UNAPPLIED_SETTINGS = ("alpha_pattern", "layers_to_transform", "exclude_modules")


@dataclass(frozen=True)
class Result:
    folder: RunFolder
    record: Record
    config: Config
    edited: bool = False
    """Whether it was changed after training, so that the record's loss and scores are not its own."""

    @property
    def full(self) -> bool:
        return self.record.full

    @property
    def weights(self) -> Path:
        """adapter/, or model/."""
        return self.folder.result(full=self.full)

    def open_base(self) -> Model:
        """With the tokenizer and template as they were trained. Any other model is refused."""
        model = _base_of(self.folder, self.record, self.config)
        model.template = own = self.template(model.spec.folder)
        if not model.spec.revision and not _has_tokenizer_of(model, own, self.record):
            events.warn(
                f"The tokenizer in {self.config.model.path} has changed since training. "
                "The run's own is used."
            )
        return model

    def template(self, model_folder: Path) -> ChatTemplate:
        return own_template(self.folder, self.record, self.config, model_folder)

    def warn_if_unfinished(self) -> None:
        if self.record.status != "finished" and (best := self.record.best):
            events.warn(
                f"{self.folder.path} has not finished. This is its best so far, step {best.step}."
            )


def own_template(
    folder: RunFolder, record: Record, config: Config, model_folder: Path
) -> ChatTemplate:
    """The run's tokenizer, beside the model's files that choose its class and the stop tokens."""
    settings = [model_folder / "config.json", model_folder / GENERATION_FILE]
    paths = [*settings, *model_folder.glob("*.py"), *folder.tokenizer.glob("*")]
    if not (folder.tokenizer / "tokenizer_config.json").exists():
        raise InputError(f"{folder.tokenizer} is missing. Put it back from a backup.")
    with tempfile.TemporaryDirectory() as joined:
        for name, path in {path.name: path for path in paths if path.exists()}.items():
            Path(joined, name).symlink_to(path.absolute())
        return ChatTemplate.load(Path(joined), config.model, record.template.text)


def same_tokenizer(one: ChatTemplate, other: ChatTemplate) -> bool:
    return tokenizer_fingerprint(one.tokenizer) == tokenizer_fingerprint(other.tokenizer)


def is_own_export(model: Model, folder: RunFolder, record: Record) -> bool:
    """Whether the model has this run merged into it."""
    best = [record.best.document()] if record.best else []
    return model.is_merged_from([*folder.read_metrics(), *best])


def _has_tokenizer_of(model: Model, own: ChatTemplate, record: Record) -> bool:
    try:
        found = ChatTemplate.load(model.spec.folder, model.section, record.template.text)
    except InputError:
        return False
    return same_tokenizer(own, found)


def _base_of(folder: RunFolder, record: Record, config: Config) -> Model:
    path, trained = config.model.path, record.model
    if Path(path).is_absolute() and not os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise InputError(
            f"model.path: {path} is not a folder. If the base has moved, add model.path=FOLDER."
        )
    model = open_model(config, trained.revision)
    merged = is_own_export(model, folder, record)
    if merged or not model.has_weights_of(trained.document()):
        commit = f" at commit {trained.revision}" if trained.revision else ""
        raise InputError(
            f"model.path: {path} is not the base that this run was trained on, which was "
            f"{trained.path}{commit}. {'It holds the run merged in already. ' * merged}"
            "Name that base with model.path=."
        )
    return model


def _save_tokenizer(folder: RunFolder, record: Record, config: Config, target: Path) -> None:
    """From the base, for a run that has lost every copy of its own."""
    model = _base_of(folder, record, config)
    model.template = ChatTemplate.load(model.spec.folder, config.model, record.template.text)
    if model.difference(record.model.document()):
        raise InputError(
            f"{folder.tokenizer} is missing or damaged, and the tokenizer in {config.model.path} "
            "has changed since training. Name an unchanged copy of the base with model.path=."
        )
    model.template.tokenizer.chat_template = record.template.text or None
    model.save_tokenizer(target)


def open_result(
    path: Path,
    overrides: Sequence[str] | Mapping[str, Any],
    command: str,
    changeable: tuple[str, ...],
) -> Result:
    """`path` is a run's folder or a sweep's, or the adapter/ or model/ in one. What is missing or
    damaged there is made again."""
    folder = RunFolder(path.absolute())
    if path.name in ("adapter", "model") and not folder.record_file.exists():
        folder = RunFolder(folder.path.parent)
    record = folder.read_record()
    if record is None and folder.sweep_file.exists():
        raise InputError(f"{path} is a sweep with no winner yet. Run `raysft sweep` to its end.")
    if record is None:
        raise InputError(
            f"{path} is not a run: it has no run's record.json. Name the folder <output>/<name>; "
            "`raysft runs` lists them."
        )
    for key in parse_overrides(overrides):
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in changeable)):
            raise InputError(f"{command} cannot change {key}. It takes {', '.join(changeable)}.")
    return _opened(folder, record, overrides)


def _opened(
    folder: RunFolder, record: Record, overrides: Sequence[str] | Mapping[str, Any]
) -> Result:
    path = folder.path
    env = {name: value for name, value in record.config.env.items() if value != REDACTED}
    config = load({**record.config.stored, "env": env}, overrides)
    save_tokenizer = partial(_save_tokenizer, folder, record, config)
    condition = usable_result(folder, record, save_tokenizer)
    result = Result(folder, record, config, edited=bool(condition.edited))
    if ADAPTER_CONFIG in condition.edited:
        settings = json.loads((file := result.weights / ADAPTER_CONFIG).read_bytes())
        for key in filter(settings.get, UNAPPLIED_SETTINGS):
            raise InputError(f"{file} has been given {key}, which raysft cannot apply. Remove it.")
    if record.best and record.best.step == 0 and record.ending:
        raise InputError(f"{path} has no trained result. {explain_nothing_learnt(record)}")
    if not record.best_step:
        raise InputError(
            f"{path} has no trained {result.weights.name}/ yet: no step has lowered the validation "
            "loss so far. Run `raysft train` to its end first."
        )
    return result
