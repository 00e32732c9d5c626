"""Reads a data file's rows one at a time. What it holds decides how; its name breaks ties."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TextIO

from orchestrator.data.readers import arrow_records
from orchestrator.data.readers.decoding import data_text
from orchestrator.data.readers.json_records import SPACE, json_records
from orchestrator.data.readers.records import Note, Record, lines_of
from orchestrator.data.readers.table_records import HEAD, find_header, table_records
from orchestrator.data.schemas.layout import AUTO, KNOWN_NAMES, Layout
from orchestrator.data.schemas.values import plain_name
from orchestrator.errors import InputError, first_line
from orchestrator.files.text import open_bytes
from orchestrator.templates.conversation import BadRow

__all__ = ["BadRow", "read_records"]
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow", ".txt")
# Rows have fields of these names, but so do settings and keys.
SETTINGS_NAMES = {"user", "system", "context", "target", "input", "output", "tools", "from", "role"}
GZIP = b"\x1f\x8b"
OTHER_FILES = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Office file. Save it as CSV UTF-8",
    b"%PDF-": "is a PDF. Extract its text into JSONL",
    **dict.fromkeys(
        (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY", b"7z\xbc\xaf"),
        "is compressed, and not with gzip. Unpack it",
    ),
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"<!DOCTYPE html": "is a web page. Download the raw file",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(
    path: Path, layout: Layout = AUTO, note: Note = lambda text: None, encoding: str | None = None
) -> Iterator[Record]:
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(open_bytes(path))
            if (start := raw.peek(32)).startswith(arrow_records.MAGIC):
                yield from arrow_records.arrow_records(path, start)
                return
            if start.startswith(GZIP):
                raw = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=raw)))
            _refuse_other_files(path, raw.peek(300))
            with data_text(raw, path, encoding) as file:
                yield from _text_records(file, path, layout, note)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read ({first_line(error)}). It may have been cut short."
        ) from None


def is_row(record: Record, layout: Layout) -> bool:
    """Whether it is meant as one, good or bad."""
    try:
        value = record.value()
    except BadRow:
        return False
    items = value[:1] if isinstance(value, list) else [value]
    names = {plain_name(name) for item in items if isinstance(item, dict) for name in item}
    known = names & (KNOWN_NAMES | {"role", "from", "chosen", "rejected"})
    return len(known) > 1 or bool(known - SETTINGS_NAMES or names & set(layout.columns.values()))


def is_settings_file(path: Path, layout: Layout, encoding: str | None) -> bool:
    """A .json that is one object and no row, such as a service account's key."""
    if suffix_of(path) != ".json":
        return False
    try:
        first = list(islice(read_records(path, layout, encoding=encoding), 2))
        return (
            len(first) == 1 and isinstance(first[0].value(), dict) and not is_row(first[0], layout)
        )
    except (InputError, BadRow):  # Reading it will say what is wrong.
        return False


def _refuse_other_files(path: Path, start: bytes) -> None:
    if start[257:262] == b"ustar" or start.startswith(arrow_records.MAGIC):
        raise InputError(f"{path} is an archive. Unpack it.")
    for magic, problem in OTHER_FILES.items():
        if start.startswith(magic):
            raise InputError(f"{path} {problem}.")


def _text_records(file: TextIO, path: Path, layout: Layout, note: Note) -> Iterator[Record]:
    head, suffix = file.read(HEAD), suffix_of(path)
    file.seek(0)
    opening = "".join(head.lstrip(SPACE)[:200].split())
    if suffix in JSON_SUFFIXES or opening.startswith(('{"', '[{"', '[[{"')):
        return json_records(file, path, layout, note)
    if suffix == ".txt":
        # Excel's "Unicode Text" is a table too.
        header = find_header(head, layout)
        if header is None or header.known < 2 or layout.format == "text":
            return _documents(file, path, layout.named.get("text", "text"))
    return table_records(file, path, layout, note)


def _documents(file: TextIO, path: Path, field: str) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file, path), 1):
        if line.strip():
            yield Record(number, {field: line.removesuffix("\n")})
