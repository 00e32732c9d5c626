"""The formats of data files. What a file holds decides its reader; its name breaks ties.

To add a format, write a `Reader` in a module beside this one, and give it a line in `FORMATS`. If
`OTHER_FILES` refuses such files, take them out of it. docs/sources.md lists the formats.
"""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from orchestrator.data.layout import AUTO, Layout
from orchestrator.data.readers import (
    arrow_reader,
    csv_reader,
    json_reader,
    txt_reader,
    workbook_reader,
)
from orchestrator.data.readers.records import Note, Record, head_of
from orchestrator.errors import InputError, first_line
from orchestrator.files.encodings import decoded
from orchestrator.files.text import open_bytes

Reader = Callable[[Any, Path, Layout, Note], Iterator[Record]]
"""Takes the open file, and gives its rows."""


class Format(NamedTuple):
    read: Reader
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()
    """How a binary format's files begin. Its reader is given bytes, and any other is given text."""


WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
FORMATS = (
    Format(json_reader.read, (".jsonl", ".json", ".ndjson")),
    Format(csv_reader.read, (".csv", ".tsv")),
    Format(arrow_reader.read, (".parquet", ".arrow"), arrow_reader.MAGIC),
    Format(workbook_reader.read, WORKBOOKS, workbook_reader.MAGIC),
    Format(txt_reader.read, (".txt",)),
)
DATA_SUFFIXES = tuple(suffix for kind in FORMATS for suffix in kind.suffixes)
NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding in data.encoding, such as cp1252 (Western), "
    "cp1251 (Cyrillic), gb18030 (Chinese) or utf-16-le."
)
GZIP = b"\x1f\x8b"
OTHER_FILES = {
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
        with open_bytes(path) as raw:
            if read := _binary_reader(start := raw.peek(32)):
                yield from read(raw, path, layout, note)
                return
            if start.startswith(GZIP):
                raw = io.BufferedReader(gzip.GzipFile(fileobj=raw))
            _refuse_other_files(path, raw.peek(300))
            with decoded(raw, path, NAME_THE_ENCODING, encoding) as file:
                yield from _text_reader(file, path)(file, path, layout, note)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read ({first_line(error)}). It may have been cut short."
        ) from None


def _refuse_other_files(path: Path, start: bytes) -> None:
    if start[257:262] == b"ustar" or _binary_reader(start):
        raise InputError(f"{path} is an archive. Unpack it.")
    for magic, problem in OTHER_FILES.items():
        if start.startswith(magic):
            raise InputError(f"{path} {problem}.")


def _binary_reader(start: bytes) -> Reader | None:
    return next((kind.read for kind in FORMATS if start.startswith(kind.magic)), None)


def _text_reader(file: TextIO, path: Path) -> Reader:
    if json_reader.opens_rows(head_of(file)):
        return json_reader.read
    named = (kind.read for kind in FORMATS if suffix_of(path) in kind.suffixes and not kind.magic)
    return next(named, csv_reader.read)
