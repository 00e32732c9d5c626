"""A split's records, cut into chunks on disk.

Reading is quick and tokenizing slow. Reading everything first finds a broken file in seconds, and
tells how much work there is.
"""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.data.readers.records import Record
from orchestrator.data.tokens.tokenization import Chunk

# Weights repeat rows chunk by chunk, so other bounds would give a weighted run another curve.
CHUNK_ROWS, CHUNK_BYTES = 2000, 2**20


@dataclass(frozen=True)
class ChunkFile:
    path: Path
    bounds: list[int]
    rows: int

    @classmethod
    def write(cls, path: Path, records: Iterable[tuple[int, Record]]) -> "ChunkFile":
        bounds, rows, waiting = [0], 0, 0
        with path.open("wb") as file:
            for index, record in records:
                file.write(pickle.dumps((index, *record)))
                rows, waiting = rows + 1, waiting + 1
                if waiting == CHUNK_ROWS or file.tell() - bounds[-1] >= CHUNK_BYTES:
                    bounds.append(file.tell())
                    waiting = 0
            return cls(path, bounds + [file.tell()] * bool(waiting), rows)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def packed(self, index: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.bounds[index])
            return file.read(self.bounds[index + 1] - self.bounds[index])

    def read(self, index: int) -> Chunk:
        return unpack(self.packed(index))


def unpack(packed: bytes) -> Chunk:
    chunk, stream = [], io.BytesIO(packed)
    while stream.tell() < len(packed):
        file, *record = pickle.load(stream)
        chunk.append((file, Record(*record)))
    return chunk
