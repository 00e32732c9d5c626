"""The rows of a JSON file: one a line, an array of any size, or objects one after another."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from orchestrator.data.layout import Layout, is_pair
from orchestrator.data.readers.records import Note, Record, head_of, lines_of, too_long
from orchestrator.data.values import LONGEST_ROW, TOO_DEEP, plain_name, quoted
from orchestrator.errors import InputError
from orchestrator.templates.conversation import BadRow

BLOCK = 2**18
# Ctrl-Z ends files that `copy a+b` joined.
SPACE = " \t\r\n\ufeff\x1a"
COMMENTS = ("//", "```")
COMMENTS_SKIPPED = "its lines that begin with // or ``` are no rows"
BETWEEN_VALUES = re.compile(f"[{SPACE},]*")
# It only finds where a value ends, so it need not make numbers.
SKIMMER = json.JSONDecoder(strict=False, parse_int=len, parse_float=len)


def opens_rows(head: str) -> bool:
    """Whether a file is JSON, whatever it is called."""
    return "".join(head.lstrip(SPACE)[:200].split()).startswith(('{"', '[{"', '[[{"'))


def read(file: TextIO, path: Path, layout: Layout, note: Note) -> Iterator[Record]:
    head = head_of(file).lstrip(SPACE)
    while head.startswith(COMMENTS):
        head = head.partition("\n")[2].lstrip(SPACE)
    one_a_line = _is_one_a_line(head, layout)
    records = _by_line(file, path, note) if one_a_line else _Scanner(file, path, note).records()
    first = list(islice(records, 2))
    if len(first) == 1 and (rows := _rows_within(first[0], layout, note)):
        return (
            Record(first[0].line, row if isinstance(row, dict) else json.dumps(row), number)
            for number, row in enumerate(rows, 1)
        )
    return chain(first, records)


def _is_one_a_line(head: str, layout: Layout) -> bool:
    first, _, rest = head.partition("\n")
    try:
        value, end = SKIMMER.raw_decode(head)
    except (ValueError, RecursionError):
        return not head.startswith("[") and first.strip() != "{"
    if isinstance(value, list):  # Each line may be a bare list of turns, or of pairs.
        pairs = all(map(is_pair, value)) and layout.named.keys().isdisjoint(("prompt", "response"))
        return end <= len(first) and bool(rest.strip(SPACE)) and (pairs or _are_turns(value))
    return end == len(first.rstrip(SPACE + ","))


def _are_turns(items: list[Any]) -> bool:
    return all(
        isinstance(item, dict) and not {"role", "from"}.isdisjoint(map(plain_name, item))
        for item in items
    )


def _by_line(file: TextIO, path: Path, note: Note) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file, path), 1):
        if (text := line.strip().strip(SPACE).removesuffix(",")).startswith(COMMENTS):
            note(COMMENTS_SKIPPED)
        elif text:
            yield Record(number, text)


class _Scanner:
    """Holds one value at a time. After broken JSON there is no telling where the next begins."""

    def __init__(self, file: TextIO, path: Path, note: Note) -> None:
        self._file, self._path, self._note = file, path, note
        self._buffer, self._position, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        in_array, number, last_line = False, 0, 0
        while mark := self._next_mark():
            if mark == ("]" if in_array else "["):
                in_array, last_line = not in_array, self._line
                self._position += 1
                continue
            line, number = self._line, number + 1
            yield Record(line, self._value(), number if line == last_line else 0)
            last_line = line
        if in_array:
            raise InputError(
                f"{self._path}:{self._line}: not valid JSON: the file ends before its closing ]. "
                "It may have been cut short."
            )

    def _next_mark(self) -> str:
        while True:
            gap = BETWEEN_VALUES.match(self._buffer, self._position)
            assert gap is not None
            self._take(gap.end())
            mark = self._buffer[self._position : self._position + 1]
            if mark not in "/`":
                return mark
            end = self._buffer.find("\n", self._position)
            if end < 0 and self._read_more():
                continue
            if not self._buffer.startswith(COMMENTS, self._position):
                return mark
            self._take(len(self._buffer) if end < 0 else end)
            self._note(COMMENTS_SKIPPED)

    def _value(self) -> str:
        while True:
            try:
                end = SKIMMER.raw_decode(self._buffer, self._position)[1]
            except RecursionError:
                raise InputError(f"{self._path}:{self._line}: {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                # The longest word that the buffer's end can cut is -Infinity.
                cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 12
                if not (cut and self._read_more()):
                    raise self._broken(error) from None
            else:
                # A number that the buffer's end has cut reads as a shorter one.
                cut = self._buffer[end : end + 3].lower() in ("", ".", "e", "e+", "e-")
                if not (cut and self._read_more()):
                    return self._take(end)

    def _take(self, end: int) -> str:
        text = self._buffer[self._position : end]
        self._line += text.count("\n")
        self._position = end
        return text

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._position
        if held > LONGEST_ROW:
            raise too_long(self._path, self._line)
        if more := self._file.read(min(max(BLOCK, held), LONGEST_ROW + 1 - held)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _broken(self, error: json.JSONDecodeError) -> InputError:
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        near = self._buffer[error.pos : error.pos + 30].partition("\n")[0]
        return InputError(
            f"{self._path}:{line}: not valid JSON ({error.msg.removesuffix(' at')} at "
            f"{repr(near) if near else 'the end'}). Mend it; the rows after it cannot be told apart."
        )


def _rows_within(only: Record, layout: Layout, note: Note) -> list[Any]:
    """Of a file that is one object: {"data": [...]}, or a table by columns."""
    try:
        whole = only.value()
    except BadRow:
        return []
    if not isinstance(whole, dict) or not whole:
        return []
    columns = list(whole.values())
    if all(isinstance(c, dict) and c and all(map(str.isdigit, c)) for c in columns):
        numbers = dict.fromkeys(number for column in columns for number in column)
        return [{name: column.get(n) for name, column in whole.items()} for n in numbers]
    if _are_columns(columns):
        return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
    lists = [
        name
        for name, value in whole.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) != 1 or _are_turns(whole[lists[0]][:1]):
        return []
    if any(plain_name(name) in layout.known_names for name in whole.keys() - lists):
        return []
    note(f"its rows are read from {quoted(lists[0])}")
    return list(whole[lists[0]])


def _are_columns(values: list[Any]) -> bool:
    """Lists of one length, of which one holds texts or conversations, where a row's holds turns."""
    if not all(isinstance(v, list) and len(v) == len(values[0]) > 1 for v in values):
        return False
    return any(
        (isinstance(first, str) and len(values) > 1)
        or (isinstance(first, list) and bool(first) and _are_turns(first))
        for first, *_ in values
    )
