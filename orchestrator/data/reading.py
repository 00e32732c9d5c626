"""Reads the records of a JSONL file, one at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.data.values import BadRow
from orchestrator.errors import InputError
from orchestrator.text_files import first_undecodable, open_text

LONGEST_LINE = 16 * 2**20
DEEPEST = 64


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and its value, or the `BadRow` that says why it has none."""
    with open_text(path) as file:
        number = 0
        while line := file.readline(LONGEST_LINE + 1):
            number += 1
            if len(line) > LONGEST_LINE:
                raise InputError(
                    f"{path}:{number}: the line is over {LONGEST_LINE // 2**20} MiB. "
                    "Write one conversation on each line."
                )
            # Files that were joined keep each part's byte order mark.
            if text := line.strip().lstrip("\ufeff"):
                try:
                    yield number, _parse(text)
                except BadRow as problem:
                    yield number, problem


def _parse(text: str) -> Any:
    if first_undecodable(text) is not None:
        raise BadRow("not UTF-8 text; save the file as UTF-8")
    too_deep = BadRow(f"nested over {DEEPEST} deep")
    try:
        value = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise BadRow(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}); "
            "each line should hold one whole object"
        ) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise BadRow("holds a number too long to read; put it in quotes") from None
    if text.count("{") + text.count("[") > DEEPEST and _deeper_than(value, DEEPEST):
        raise too_deep
    if (
        "\\ud" in text.lower()
        and first_undecodable(json.dumps(value, ensure_ascii=False)) is not None
    ):
        raise BadRow("holds half of a surrogate pair, such as an emoji cut in two; remove it")
    return value


def _deeper_than(value: Any, limit: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(_deeper_than(item, limit - 1) for item in inner)
