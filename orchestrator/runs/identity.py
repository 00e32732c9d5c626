"""Decides whether a config continues the run in a folder, or would change its result."""

import json
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator import events
from orchestrator.config.environment import without_secrets
from orchestrator.config.keys import flattened
from orchestrator.config.rules import Conflict, settled
from orchestrator.config.schema import INHERITED_KEYS, Config
from orchestrator.errors import InputError, WouldChange
from orchestrator.models.model import Model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.record import Record
from orchestrator.runs.recorded_config import RecordedConfig
from trainers.megatron.arguments import SPEED_ONLY
from trainers.storage.stores import is_uri

# These change the speed, the place or the test, and never the curve.
FREE_KEYS = (
    "name", "output", "parallel", "env", "tracking", "sweep", "network", "blind_test", "data.test",
    "data.skip_bad_rows", "train.micro_batch", "train.recompute", "train.keep_checkpoints",
    "train.save_minutes", "model.trust_remote_code", "model.check_end_of_turn",
)  # fmt: skip
# These are compared by what they point at, so that files may move.
POINTER_KEYS = (
    "model.path", "model.adapter", "model.template", "data.train", "data.validation", "data.encoding",
    "data.allow_empty_answers",
)  # fmt: skip
LENGTH_KEYS = ("train.steps", "train.epochs")
# What the first release took where today's default is `auto`.
FORMER_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Change:
    key: str
    how: str

    def __str__(self) -> str:
        return f"{self.key} ({self.how})"


def as_it_began(config: Config, recorded: RecordedConfig) -> Config:
    """A run keeps the defaults that it began under."""
    if config.data.max_length is None and recorded.data.max_length == FORMER_MAX_LENGTH:
        data = config.data.model_copy(update={"max_length": FORMER_MAX_LENGTH})
        config = config.model_copy(update={"data": data})
    if not recorded.model.quantize_experts:
        model = config.model.model_copy(update={"quantize_experts": False})
        config = config.model_copy(update={"model": model})
    return with_inherited(config, recorded) if config.model.adapter else config


def with_inherited(config: Config, other: Config) -> Config:
    """With the other's values, for the keys that `model.adapter` decides and this one lacks."""
    for key in config.unset(INHERITED_KEYS):
        name, _, leaf = key.partition(".")
        if theirs := getattr(other, name):
            section = getattr(config, name).model_copy(update={leaf: getattr(theirs, leaf)})
            config = config.model_copy(update={name: section})
    return config


def differences(old: RecordedConfig, new: Config) -> list[Change]:
    """Every key that differs. One that `old` lacks has its default, as it would in a config file."""
    completed: Config = old
    with suppress(Conflict):  # With a rule that is newer than the run.
        completed = settled(old)
    before = flattened(completed.recorded())
    for key, value in flattened(without_secrets(old.stored)).items():
        if not (isinstance(value, list) and key in before):  # Sources have defaults of their own.
            before[key] = value
    after = flattened(as_it_began(new, old).recorded())
    return [
        Change(key, f"{json.dumps(before.get(key))}, now {json.dumps(after.get(key))}")
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def changed_keys(old: RecordedConfig, new: Config, also: tuple[str, ...] = ()) -> list[Change]:
    """Of the keys that decide the curve, and of those under `also`."""
    if (old.lora is None) != (new.lora is None):
        return [Change("lora", "null, now set" if old.lora is None else "set, now null")]
    was, now = old.parallel.engine, new.parallel.engine
    if now != "auto" and [was, now].count("megatron") == 1:
        return [Change("parallel.engine", f"{was}, now {now}; Megatron's checkpoints are its own")]
    return [
        change
        for change in differences(old, new)
        if _under(change.key, also)
        or not _under(change.key, FREE_KEYS + POINTER_KEYS)
        or (now == "megatron" and _fixed_on_megatron(change.key, full=old.lora is None))
    ]


def _fixed_on_megatron(key: str, *, full: bool) -> bool:
    if key.startswith("parallel.megatron."):
        return not SPEED_ONLY.fullmatch(key.rpartition(".")[2])
    # Whole weights are stored as each tensor-parallel rank cut them.
    return key == "parallel.mtp" or (full and key in ("parallel.tp", "parallel.etp"))


def changed_contents(old: Record, new: Record, model: Model) -> list[Change]:
    """`model` is the new one's."""
    changes = []
    if difference := model.difference(old.model.document()):
        changes.append(Change("model.path", difference))
    if old.starting_adapter != new.starting_adapter:
        changes.append(Change("model.adapter", "another adapter, or none"))
    if new.schedule.steps < min(old.last_step, old.schedule.steps):
        changes.append(Change("train.steps", f"{old.schedule.steps}, now {new.schedule.steps}"))
    if old.template.sha256 != new.template.sha256:
        changes.append(Change("model.template", "the chat template differs"))
    for split in ("train", "validation"):
        if old.data.splits[split].token_sha256 != new.data.splits[split].token_sha256:
            changes.append(Change(f"data.{split}", "its rows differ"))
    return changes


def warn_of_changed_test(old: Record, new: Record) -> None:
    """Between a finished run's record and the one that its config would get today."""
    changes = [
        str(change)
        for change in differences(old.config, new.config)
        # The batch changes no answer.
        if _under(change.key, ("blind_test",)) and change.key != "blind_test.batch"
    ]
    before, after = (
        test and (test.file_hashes, test.rows) for test in (old.data.test, new.data.test)
    )
    if changes or before != after:
        events.warn(
            f"The blind test was not repeated for the changed {'; '.join(changes) or 'data.test'}. "
            "`raysft eval` does that."
        )


def refuse_changes(changes: list[Change], folder: Path) -> None:
    if changes:
        raise WouldChange(
            f"{folder} holds a run that this config would change: {'; '.join(map(str, changes))}. "
            "Undo that to go on with it, start a new run with name=ANOTHER, or start over with --replace."
        )


def _under(key: str, roots: tuple[str, ...]) -> bool:
    return any(key == root or key.startswith(f"{root}.") for root in roots)


def begun_run(folder: RunFolder, config: Config) -> Record | None:
    """The record of a run that has taken a step. Before that, there is nothing to protect."""
    record = folder.read_record()
    if record is None:
        return None
    measured = [line["step"] for line in folder.read_metrics()]
    if not any([record.last_step, record.best_step, *folder.checkpoint_steps(), *measured]):
        return None
    changes = changed_keys(record.config, config)
    only_length = all(change.key in LENGTH_KEYS for change in changes)
    if changes and only_length and config.train.schedule == "constant" and not record.trial:
        return record  # No step's learning rate depends on how many follow.
    if changes and only_length and record.status == "finished":
        raise InputError(_how_to_train_on(record, config))
    refuse_changes(changes, folder.path)
    return record


def _how_to_train_on(record: Record, config: Config) -> str:
    was, train, place = record.config.train, config.train, f"{config.output}/{config.name}"
    key, now = "steps" if train.steps else "epochs", train.steps or train.epochs or 0
    before = record.schedule.steps if train.steps else was.epochs or 0
    start = [f"model.path={place}/model"] if record.full else [f"model.adapter={place}"]
    if is_uri(place) and not record.full:  # Then the adapter cannot name it.
        start.append(f"model.path={config.model.path}")
    words = [
        f"name={config.name}-longer",
        *start,
        f"train.{key}={round(now - before if now > before else now, 9)}",
    ]
    return (
        f"train.{key}: {place} has finished, and its learning rate has decayed over "
        f"{record.schedule.steps:,} steps. To train on from its result, add this to the command:\n"
        f"  {shlex.join(words)}\nTo train from the start instead, add name=ANOTHER or --replace."
    )
