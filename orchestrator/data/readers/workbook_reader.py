"""The rows of an Excel or OpenDocument workbook, read as those of a CSV file are."""

import csv
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, CellError, MergedCellsNotSupported

from orchestrator.data.layout import Layout
from orchestrator.data.readers.csv_reader import (
    MOST_TITLE_LINES,
    Header,
    find_header,
    records_under,
)
from orchestrator.data.readers.records import Note, Record
from orchestrator.data.values import plain_name, quoted
from orchestrator.errors import InputError, first_line
from orchestrator.templates.conversation import BadRow

MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
MOST_BYTES = 2**30
"""Unpacked. A sheet is read whole."""


class _Sheet(NamedTuple):
    cells: Any
    merged: list[tuple[tuple[int, int], tuple[int, int]]]
    """The first and the last cell of each range."""


class _Error(str):
    """Such as #N/A."""


def read(raw: BufferedReader, path: Path, layout: Layout, note: Note) -> Iterator[Record]:
    try:
        _check_size(path)
        book = CalamineWorkbook.from_filelike(raw)
        if layout.sheet not in (None, *book.sheet_names):
            known = ", ".join(map(quoted, book.sheet_names))
            raise InputError(f"{path} has no sheet {quoted(layout.sheet or '')}. It has {known}.")
        names = [layout.sheet] if layout.sheet else book.sheet_names
        sheets = {name: _sheet(book, name) for name in names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({first_line(error)}). If it is an archive, "
            "unpack it. If it has a password, or stray cells far from its rows, save it without them."
        ) from None
    headers = {name: _header(sheet, layout) for name, sheet in sheets.items()}
    name, header = _only_table(path, {name: found for name, found in headers.items() if found})
    if others := [other for other, sheet in sheets.items() if other != name and sheet.cells.height]:
        note(
            f"only its sheet {quoted(name)} holds rows; not read: {', '.join(map(quoted, others))}"
        )
    rows = islice(enumerate(_rows(sheets[name]), 1), header.line, None)
    for record in records_under(header, rows, path, layout, note):
        yield _without_errors(record, layout)


def _sheet(book: Any, name: str) -> _Sheet:
    try:
        cells = book.get_sheet_by_name(name, load_merged_cells=True)
        return _Sheet(cells, cells.merged_cell_ranges)
    except MergedCellsNotSupported:
        return _Sheet(book.get_sheet_by_name(name, load_merged_cells=False), [])


def _without_errors(record: Record, layout: Layout) -> Record:
    cells = record.content if isinstance(record.content, dict) else {}
    for name, cell in cells.items():
        if isinstance(cell, _Error) and plain_name(name) in layout.known_names:
            return Record(
                record.line, BadRow(f"its {quoted(name)} is the error {cell}; mend that formula")
            )
    return record


def _check_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MOST_BYTES:
                raise InputError(
                    f"{path} unpacks to over {MOST_BYTES >> 30} GiB. Save it as CSV UTF-8."
                )


def _only_table(path: Path, headers: dict[str, Header]) -> tuple[str, Header]:
    if not headers:
        raise InputError(
            f"{path}: no header names a prompt, an answer or a text. Name your columns in "
            "data.columns, as in {prompt: ..., response: ...}, or add a header row."
        )
    if len(headers) > 1:
        raise InputError(
            f"{path} has rows on the sheets {', '.join(map(quoted, headers))}. Name one in each "
            f"source, as in {{path: {path.name}, sheet: {next(iter(headers))}}}."
        )
    return next(iter(headers.items()))


def _header(sheet: _Sheet, layout: Layout) -> Header | None:
    rows = [
        [" ".join(cell.split()) for cell in row] for row in islice(_rows(sheet), MOST_TITLE_LINES)
    ]
    csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(rows)
    header = find_header(text.getvalue(), layout)
    return header and replace(header, cells=rows[header.line - 1])


def _rows(sheet: _Sheet) -> Iterator[list[str]]:
    """From its first line, whether or not that is empty. A cell that spans rows belongs to each."""
    cells, spans = sheet.cells, defaultdict(list)
    repeated: dict[int, tuple[str, int]] = {}
    for (top, column), (bottom, _) in sheet.merged if cells.height else ():
        spans[top].append((column - cells.start[1], bottom))
    for number, values in enumerate(cells.iter_rows(preserve_errors=True) if cells.height else ()):
        row = list(map(_text, values))
        repeated |= {
            place: (row[place], last) for place, last in spans[number] if 0 <= place < len(row)
        }
        for place, (text, last) in repeated.items():
            row[place] = text if number <= last else row[place]
        yield row


def _text(cell: Any) -> str:
    """As a spreadsheet shows a cell that has no format."""
    if isinstance(cell, CellError):
        return _Error(cell.value)
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() else f"{Decimal(f'{cell:.15g}'):f}"
    return re.sub(r"\r\n?", "\n", str(cell))
