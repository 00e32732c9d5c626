"""SHA-256 of stored files, taken in threads."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

THREADS = 8


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Of those that are there."""
    present = sorted(name for name in names if (folder / name).is_file())
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(present, pool.map(checksum, (folder / n for n in present)), strict=True))


class WrittenFiles:
    """Each rank hashes a file of its own from the page cache, while the next is being written."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pool = folder, ThreadPoolExecutor(THREADS)
        self._pending: dict[str, Future[str]] = {}

    def add(self, path: Path) -> None:
        self._pending[path.relative_to(self._folder).as_posix()] = self._pool.submit(checksum, path)

    def of_all_ranks(self, gather: Callable[[Any], list[Any]]) -> dict[str, str]:
        """A collective, after which every rank's files are complete."""
        self._pool.shutdown()
        own = {name: pending.result() for name, pending in self._pending.items()}
        return {name: value for share in gather(own) for name, value in share.items()}
