"""The rows of a Parquet file, or of an Arrow file as `datasets` saves it."""

from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.data.layout import Layout
from orchestrator.data.readers.records import Note, Record, too_long
from orchestrator.data.values import LONGEST_ROW
from orchestrator.errors import InputError, first_line

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
MAGIC = (PARQUET, ARROW_FILE, ARROW_STREAM)
BATCH_ROWS, BATCH_BYTES = 256, 2**22


def read(raw: BufferedReader, path: Path, layout: Layout, note: Note) -> Iterator[Record]:
    number = 0
    try:
        with pa.OSFile(str(path)) as file:
            for batch in _batches(file, path, raw.peek(32)):
                for offset in range(0, len(batch), BATCH_ROWS):
                    for row in batch.slice(offset, BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                        number += 1
                        yield Record(number, _as_json(row))
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(
            f"{path}:{number + 1}: cannot be read: {first_line(error)} It may have been cut short."
        ) from None


def _batches(file: Any, path: Path, start: bytes) -> Iterator[Any]:
    if start.startswith(ARROW_STREAM):
        yield from pa.ipc.open_stream(file)
    elif start.startswith(ARROW_FILE):
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        from pyarrow.parquet import ParquetFile

        table, first = ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False), 1
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            row_bytes = 1 + group.total_byte_size // max(1, group.num_rows)
            if row_bytes > LONGEST_ROW:
                raise too_long(path, first)
            rows = min(BATCH_ROWS, 1 + BATCH_BYTES // row_bytes)
            yield from table.iter_batches(rows, [index], use_threads=False)
            first += group.num_rows


def _as_json(value: Any) -> Any:
    """A column gives each object every key that any other has, as a null; those go again."""
    if isinstance(value, dict):
        return {str(key): _as_json(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_as_json(inner) for inner in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return value if isinstance(value, str | int | float | None) else str(value)
