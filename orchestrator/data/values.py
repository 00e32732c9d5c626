"""The values in a row: JSON within limits, and text however it was typed."""

import ast
import json
import math
import re
import warnings
from collections.abc import Container
from functools import lru_cache
from typing import Any

from orchestrator.files.encodings import SURROGATE
from orchestrator.files.text import deeper_than
from orchestrator.templates.conversation import BadRow

LONGEST_ROW = 16 * 2**20
DEEPEST = 64
# Each costs some hundred bytes of memory, however little of the file it takes.
MOST_CONTAINERS = 500_000
LONGEST_PYTHON_LITERAL = 2**20
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# What numpy adds to Python's repr, outside strings: array(...), nan, and no commas between items.
NUMPY_REPR = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?P<nan>\bnan\b)"""
    r"""|(?P<gap>(?<=[}\])'"])\s++(?=[{\['"]|array))|\barray(?=\()|,\s*+dtype=\w+"""
)
TOO_DEEP = f"nested over {DEEPEST} deep"


class Spelled(float):
    """A number that remembers how it was written: the answer 2.50 is not the answer 2.5."""

    def __init__(self, text: str) -> None:
        self.spelling = text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if mapping[key] is not value and mapping[key] != value:
                raise BadRow(f"has {quoted(key)} twice, with different values; keep one")
    return mapping


_DECODER = json.JSONDecoder(strict=False, parse_float=Spelled, object_pairs_hook=_without_repeats)


def parse_json(text: str) -> Any:
    """Raises `json.JSONDecodeError` for broken JSON, and `BadRow` for all else."""
    containers = text.count("{") + text.count("[")
    if containers > MOST_CONTAINERS:
        raise BadRow(f"holds over {MOST_CONTAINERS:,} lists and objects, or is {TOO_DEEP}")
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRow("holds a number too long to read; put it in quotes") from None
    if containers > DEEPEST and deeper_than(value, DEEPEST):
        raise BadRow(TOO_DEEP)
    if SURROGATE_ESCAPE.search(text) and SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise BadRow("holds half of a surrogate pair, such as an emoji cut in two; remove it")
    return value


def unpacked(value: Any, what: str) -> Any:
    """A list or object that was stored as text: as JSON, or as pandas writes it into a cell."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        problem = f"{what} is not valid JSON ({json_fault(error)})"
    if len(value) <= LONGEST_PYTHON_LITERAL and value.lstrip().startswith(("[", "{")):
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = NUMPY_REPR.sub(_as_python, value.strip())
                return parse_json(json.dumps(ast.literal_eval(literal)))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
    raise BadRow(problem)


def _as_python(found: re.Match[str]) -> str:
    return {"string": found[0], "nan": "None", "gap": ","}.get(found.lastgroup or "", "")


def json_fault(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def is_absent(value: Any) -> bool:
    """pandas writes NaN for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return not value if isinstance(value, (list, dict)) else is_absent(value)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Spelled):
        return value.spelling
    if is_absent(value):
        raise BadRow(f"{what} is missing or null")
    if isinstance(value, list | bytes):
        found = "a list" if isinstance(value, list) else "binary data"
        raise BadRow(f"{what} should be text, and is {found}")
    if isinstance(value, bool | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`System Prompt`, `systemPrompt` and `system_prompt` are one name."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name.strip("\ufeff"))
    return "_".join(words.replace("-", " ").lower().split())


def by_plain_name(mapping: dict[str, Any]) -> dict[str, Any]:
    """Without its nulls, which tables give to every row that lacks a field."""
    pairs = [(plain_name(key), value) for key, value in mapping.items() if not is_absent(value)]
    return _without_repeats(pairs)


def without(fields: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def take(fields: dict[str, Any], *names: str) -> Any:
    """Removes the spellings of one field, and gives its value."""
    found = [(name, fields.pop(name)) for name in names if name in fields]
    filled = [pair for pair in found if not is_blank(pair[1])] or found[:1]
    for name, value in filled[1:]:
        if value != filled[0][1]:
            raise BadRow(f'has both "{filled[0][0]}" and "{name}", which differ; keep one')
    return filled[0][1] if filled else None


def quoted(value: Any) -> str:
    return f'"{str(value)[:40]}"'
