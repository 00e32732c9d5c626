"""Decides whether a config continues the run in a folder, or would change its result."""

import json
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.environment import without_secrets
from orchestrator.config.keys import flattened, lookup
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.misshapen import check_record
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


def as_it_began(config: Config, recorded: dict[str, Any]) -> Config:
    """A run keeps the defaults that it began under."""
    if config.data.max_length is None and lookup(recorded, "data.max_length") == FORMER_MAX_LENGTH:
        data = config.data.model_copy(update={"max_length": FORMER_MAX_LENGTH})
        return config.model_copy(update={"data": data})
    return config


def changed_keys(
    old: dict[str, Any], new: dict[str, Any], among: tuple[str, ...] = ()
) -> list[str]:
    """Between two recorded configs: the keys that decide the curve, or else those `among`."""
    before, after = (flattened(_without_nulls(without_secrets(config))) for config in (old, new))
    if (before.get("data.max_length"), after["data.max_length"]) == (FORMER_MAX_LENGTH, "auto"):
        after["data.max_length"] = FORMER_MAX_LENGTH
    if not among and (old["lora"] is None) != (new["lora"] is None):
        return [f"lora ({'null, now set' if old['lora'] is None else 'set, now null'})"]
    engines = [lookup(config, "parallel.engine") for config in (old, new)]
    if not among and engines[1] != "auto" and engines.count("megatron") == 1:
        return [
            f"parallel.engine ({engines[0]}, now {engines[1]}; Megatron's checkpoints are its own)"
        ]
    fixed: tuple[str, ...] = ("parallel.mtp",) if "megatron" in engines[1:] else ()
    if (
        fixed and old["lora"] is None
    ):  # Whole weights are stored as each tensor-parallel rank cut them.
        fixed += ("parallel.tp", "parallel.etp")
    if fixed:
        options = [key for key in (*before, *after) if key.startswith("parallel.megatron.")]
        fixed += tuple(key for key in options if not SPEED_ONLY.fullmatch(key.rpartition(".")[2]))
    return [
        f"{key} ({json.dumps(before.get(key))}, now {json.dumps(after.get(key))})"
        for key in dict.fromkeys([*before, *after])
        if before.get(key) != after.get(key)
        and (
            _under(key, among)
            if among
            else key in fixed or not _under(key, FREE_KEYS + POINTER_KEYS)
        )
    ]


def changed_contents(old: dict[str, Any], new: dict[str, Any], model: Model) -> list[str]:
    """Between two records. `model` is the new one's."""
    changes = []
    if difference := model.difference(old["model"]):
        changes.append(f"model.path ({difference})")
    if old["template"]["sha256"] != new["template"]["sha256"]:
        changes.append("model.template (the chat template differs)")
    for split in ("train", "validation"):
        if old["data"][split]["token_sha256"] != new["data"][split]["token_sha256"]:
            changes.append(f"data.{split} (its rows differ)")
    return changes


def warn_of_changed_test(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Between a finished run's record and the one that its config would get today."""
    changes = changed_keys(old["config"], new["config"], among=("blind_test",))
    changes = [c for c in changes if not c.startswith("blind_test.batch ")]  # It changes no answer.
    tests = [record["data"].get("test", {}) for record in (old, new)]
    files = [[file["sha256"] for file in test.get("files", ())] for test in tests]
    if changes or files[0] != files[1] or tests[0].get("rows") != tests[1].get("rows"):
        events.warn(
            f"The blind test was not repeated for the changed {'; '.join(changes) or 'data.test'}. "
            "`raysft eval` does that."
        )


def refuse_changes(changes: list[str], folder: Path) -> None:
    if changes:
        raise InputError(
            f"{folder} holds a run that this config would change: {'; '.join(changes)}. "
            "Undo that to go on with it, or start a new run with name=ANOTHER."
        )


def _without_nulls(value: Any) -> Any:
    """A key that a later release added is unset in an earlier one's record."""
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return value


def _under(key: str, roots: tuple[str, ...]) -> bool:
    return any(key == root or key.startswith(f"{root}.") for root in roots)


def begun_run(folder: RunFolder, config: Config) -> dict[str, Any] | None:
    """The record of a run that has taken a step. Before that, there is nothing to protect."""
    record = folder.read_record()
    if record is None:
        return None
    check_record(record, folder.record_file)
    steps = [
        *folder.checkpoint_steps(),
        record["last_step"],
        record["best"] and record["best"]["step"],
        *(line["step"] for line in folder.read_metrics()),
    ]
    if not any(steps):
        return None
    refuse_changes(changed_keys(record["config"], config.recorded()), folder.path)
    return record
