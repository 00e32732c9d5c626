"""Decides whether a config continues the run in a folder, or would change its result."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator import events
from orchestrator.config.environment import without_secrets
from orchestrator.config.keys import flattened
from orchestrator.config.rules import Conflict, settled
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.record import Record
from orchestrator.runs.recorded_config import RecordedConfig
from trainers.megatron.arguments import SPEED_ONLY

# These change the speed, the place or the test, and never the curve.
FREE_KEYS = (
    "name", "output", "parallel", "env", "tracking", "sweep", "network", "blind_test", "data.test",
    "data.skip_bad_rows", "train.micro_batch", "train.recompute", "train.keep_checkpoints",
    "train.save_minutes", "model.trust_remote_code", "model.check_end_of_turn",
)  # fmt: skip
# These are compared by what they point at, so that files may move.
POINTER_KEYS = (
    "model.path", "model.template", "data.train", "data.validation", "data.encoding",
    "data.allow_empty_answers",
)  # fmt: skip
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
        raise InputError(
            f"{folder} holds a run that this config would change: {'; '.join(map(str, changes))}. "
            "Undo that to go on with it, or start a new run with name=ANOTHER."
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
    refuse_changes(changed_keys(record.config, config), folder.path)
    return record
