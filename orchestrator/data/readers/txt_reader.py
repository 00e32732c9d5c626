"""The rows of a .txt file: a document on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from orchestrator.data.layout import Layout
from orchestrator.data.readers import csv_reader
from orchestrator.data.readers.records import Note, Record, head_of, lines_of


def read(file: TextIO, path: Path, layout: Layout, note: Note) -> Iterator[Record]:
    header = csv_reader.find_header(head_of(file), layout)
    if header and header.known > 1 and layout.format != "text":  # As Excel's "Unicode Text" is.
        return csv_reader.read(file, path, layout, note)
    field, lines = layout.named.get("text", "text"), enumerate(lines_of(file, path), 1)
    return (Record(n, {field: line.removesuffix("\n")}) for n, line in lines if line.strip())
