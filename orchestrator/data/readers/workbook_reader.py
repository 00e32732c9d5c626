"""The rows of an Excel or OpenDocument workbook, read as those of a CSV file are."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.data.layout import Layout
from orchestrator.data.readers.csv_reader import (
    MOST_TITLE_LINES,
    Header,
    find_header,
    records_under,
)
from orchestrator.data.readers.records import Note, Record
from orchestrator.data.values import quoted
from orchestrator.errors import InputError, first_line

MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
MOST_BYTES = 2**30
"""Unpacked. A sheet is read whole."""


def read(raw: BufferedReader, path: Path, layout: Layout, note: Note) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _check_size(path)
        book = CalamineWorkbook.from_filelike(raw)
        if layout.sheet not in (None, *book.sheet_names):
            names = ", ".join(map(quoted, book.sheet_names))
            raise InputError(f"{path} has no sheet {quoted(layout.sheet or '')}. It has {names}.")
        sheets = {
            name: book.get_sheet_by_name(name)
            for name in ([layout.sheet] if layout.sheet else book.sheet_names)
        }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({first_line(error)}). If it is an archive, "
            "unpack it; if it has a password, save it without."
        ) from None
    headers = {name: _header(sheet, layout) for name, sheet in sheets.items()}
    name, header = _only_table(path, {name: found for name, found in headers.items() if found})
    if others := [other for other, sheet in sheets.items() if other != name and sheet.height]:
        note(
            f"only its sheet {quoted(name)} holds rows; not read: {', '.join(map(quoted, others))}"
        )
    rows = islice(enumerate(_rows(sheets[name]), 1), header.line, None)
    yield from records_under(header, rows, path, layout, note)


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


def _header(sheet: Any, layout: Layout) -> Header | None:
    rows = [
        [" ".join(cell.split()) for cell in row] for row in islice(_rows(sheet), MOST_TITLE_LINES)
    ]
    csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(rows)
    header = find_header(text.getvalue(), layout)
    return header and replace(header, cells=rows[header.line - 1])


def _rows(sheet: Any) -> Iterator[list[str]]:
    """From its first line, whether or not that is empty."""
    return ([_text(cell) for cell in row] for row in (sheet.iter_rows() if sheet.height else ()))


def _text(cell: Any) -> str:
    """As a spreadsheet shows a cell that has no format."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return re.sub(r"\r\n?", "\n", str(cell))
