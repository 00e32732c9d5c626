"""The rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from orchestrator.data.layout import Layout
from orchestrator.data.readers.records import Note, Record, head_of, lines_of, too_long
from orchestrator.data.values import LONGEST_ROW, plain_name, quoted
from orchestrator.errors import InputError
from orchestrator.templates.conversation import BadRow

DELIMITERS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
MOST_TITLE_LINES, ROWS_COMPARED = 30, 50


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]
    known: int
    """How many of its names mean something to us."""

    @property
    def padded(self) -> bool:
        """`a, b` or `a  | b`: then the spaces around the other rows' cells are layout too."""
        return len(self.cells) > 1 and (
            all(cell.startswith(" ") for cell in self.cells[1:])
            or all(cell.endswith(" ") for cell in self.cells[:-1])
        )


def find_header(head: str, layout: Layout) -> Header | None:
    """The first line that names two fields that we know, or else one."""
    ours, lines = layout.known_names, head.split("\n")
    found = []
    for index, line in enumerate(lines[:MOST_TITLE_LINES]):
        for delimiter in DELIMITERS:
            cells = next(iter(_sample([line], delimiter)), [])
            if known := len(ours.intersection(_name(cell) for cell in cells)):
                below = _sample(lines[index + 1 :], delimiter)
                misfits = sum(any(row[len(cells) :]) for row in below)
                rank = (-min(known, 2), len(cells) == 1, index, misfits)
                found.append((rank, Header(index + 1, delimiter, cells, known)))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _sample(lines: list[str], delimiter: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    return list(islice(csv.reader(lines, delimiter=delimiter), ROWS_COMPARED))


def _name(cell: str) -> str:
    return plain_name(cell[:200].strip().strip('"').lstrip("#"))


def read(file: TextIO, path: Path, layout: Layout, note: Note) -> Iterator[Record]:
    head, lines = head_of(file), lines_of(file, path)
    if (header := find_header(head, layout)) is None:
        if (first := next((line.strip() for line in lines if line.strip()), None)) is None:
            return
        raise InputError(
            f"{path}:1: no header names a prompt, an answer or a text; the file begins "
            f"{first[:80]!r}. Name your columns in data.columns, as in {{prompt: ..., response: "
            "...}, or add a header such as prompt,response."
        )
    above = [line.strip(' \n",;\t') for line in islice(lines, header.line)][:-1]
    if titles := [line for line in above if line and not line.startswith("sep=")]:
        note(f"its header is on line {header.line}; {quoted(titles[0])} above it is no row")
    yield from records_under(
        header, _rows(lines, header, _quoting(head, header), path), path, layout, note
    )


def records_under(
    header: Header, rows: Iterable[tuple[int, list[str]]], path: Path, layout: Layout, note: Note
) -> Iterator[Record]:
    """Each row comes with its line."""
    names = _column_names(header, layout, path)
    for line, cells in rows:
        cells = [cell.strip() for cell in cells] if header.padded else cells
        if not any(cell.strip() for cell in cells) or cells == ["```"]:
            continue
        if all(_name(a) == _name(b) for a, b in zip(cells, header.cells, strict=False)):
            note("it repeats its header, which is no row")
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = (
                f"has {len(cells)} cells under {len(names)} column names; put quotes around a "
                f"cell that holds a {DELIMITERS[header.delimiter]}"
            )
            yield Record(line, BadRow(problem))
        else:
            yield Record(line, dict(zip(names, cells, strict=False)))


def _column_names(header: Header, layout: Layout, path: Path) -> list[str]:
    cells = [cell.strip().strip('"').lstrip("#").strip() for cell in header.cells]
    while not cells[-1]:
        cells.pop()
    names: dict[str, str] = {}
    for number, cell in enumerate(cells, 1):
        name = plain_name(cell)
        if name in names and name in layout.known_names:
            raise InputError(
                f"{path}:{header.line}: two columns are named {quoted(cell)}. Rename one."
            )
        cell = cell if name and name not in names else f"column {number}"
        names[plain_name(cell)] = cell
    return list(names.values())


def _quoting(head: str, header: Header) -> Any:
    """Many scripts write TSV with no quoting at all, so that a cell may begin with a quote."""
    if header.delimiter == "\t":
        try:
            list(csv.reader(io.StringIO(head), "excel-tab", strict=True))
        except csv.Error as error:
            if "expected after" in str(error):
                return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _rows(
    lines: Iterator[str], header: Header, quoting: Any, path: Path
) -> Iterator[tuple[int, list[str]]]:
    start, size = header.line + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > LONGEST_ROW:
                raise too_long(path, start)
            yield line

    reader = csv.reader(
        measured(),
        delimiter=header.delimiter,
        quoting=quoting,
        skipinitialspace=header.padded,
        strict=True,
    )
    try:
        for cells in reader:
            yield start, cells
            start, size = header.line + reader.line_num + 1, 0
    except csv.Error:
        raise InputError(
            f"{path}:{start}: a quoted cell does not end where it should. Close its quote, and "
            'write a quote inside it twice (""). The rows after it cannot be told apart.'
        ) from None
