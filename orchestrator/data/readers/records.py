"""One row as a reader finds it, before anything is made of it."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from orchestrator.data.values import LONGEST_ROW, json_fault, parse_json
from orchestrator.errors import InputError
from orchestrator.templates.conversation import BadRow

HEAD = 2**18
Note = Callable[[str], None]
"""Takes what a reader did that the user should hear of."""


class Record(NamedTuple):
    line: int
    """In a Parquet or Arrow file, the row's number."""
    content: str | dict[str, Any] | BadRow
    """Text is JSON, left unparsed so that whoever tokenizes the row does that work too."""
    item: int = 0
    """Its number in the file, if it shares its line with the row before."""

    def value(self) -> Any:
        if isinstance(self.content, BadRow):
            raise self.content
        if not isinstance(self.content, str):
            return self.content
        try:
            return parse_json(self.content)
        except json.JSONDecodeError as error:
            raise BadRow(
                f"not valid JSON ({json_fault(error)}); each line should hold one whole object"
            ) from None


def place(path: Path, line: int, item: int = 0) -> str:
    return f"{path}:{line}: item {item}" if item else f"{path}:{line}"


def too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}:{line}: one row takes over {LONGEST_ROW // 2**20} MiB. "
        "Write one conversation on each line, and split long documents."
    )


def head_of(file: TextIO) -> str:
    """Its beginning, which is left to be read again."""
    head = file.read(HEAD)
    file.seek(0)
    return head


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(path, number)
        # Files that were joined keep each part's byte order mark.
        yield line.lstrip("\ufeff")
