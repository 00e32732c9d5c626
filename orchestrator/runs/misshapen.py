"""Records that lack a field, or have one of another type."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import NoneType
from typing import Any

from orchestrator.errors import InputError, first_line

MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
SPLIT = {"kept": int, "files": list, "held_out": object, "token_sha256": str, "input_sha256": str}
# What a command goes by, and every release wrote: each field's type, or its own fields.
RECORD = {
    "name": str,
    "status": str,
    "ending": (str, NoneType),
    "best": (dict, NoneType),
    "last_step": int,
    "blind_test": (dict, NoneType),
    "warnings": list,
    "config": {
        "model": dict,
        "data": dict,
        "lora": (dict, NoneType),
        "parallel": dict,
        "env": dict,
    },
    "model": {"path": str, "revision": (str, NoneType), "type": object, "fingerprint": str},
    "template": {"source": str, "sha256": str, "text": str},
    "data": {"train": SPLIT, "validation": SPLIT},
    "training_answers": {"longest": int, "fields": list, "common_fields": list},
    "versions": dict,
    "hardware": (list, NoneType),
    "plan": (dict, NoneType),
    "setup": (dict, NoneType),
    "performance": dict,
    "attempts": list,
}
BEST = {"best": {"step": int, "val_loss": (int, float)}}


def check_record(record: dict[str, Any], file: Path) -> None:
    shape = RECORD | BEST if record.get("best") else RECORD
    for field in _odd_fields(record, shape):
        raise InputError(
            f"{file} is damaged: `{field}` is missing, or is not as raysft wrote it. Nothing in the "
            "folder was touched; put the file back from a backup, or train under another name."
        )


def _odd_fields(document: dict[str, Any], shape: dict[str, Any]) -> Iterator[str]:
    for key, kind in shape.items():
        nested = isinstance(kind, dict)
        if key not in document or not isinstance(document[key], dict if nested else kind):
            yield key
        elif nested:
            yield from (f"{key}.{inner}" for inner in _odd_fields(document[key], kind))


@contextmanager
def reading_records_of(folder: object, *also: type[Exception]) -> Iterator[None]:
    kinds: tuple[type[Exception], ...] = (*MISSHAPEN, *also)
    try:
        yield
    except kinds as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"{folder}: a record is not as raysft wrote it ({cause}). "
            "Put record.json or sweep.json back from a backup."
        ) from error
