"""Folders on S3 and Google Cloud Storage, through pyarrow. Driver and workers both use this."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from filelock import FileLock

from trainers.storage import streams
from trainers.storage.clients import client, errors_sorted
from trainers.storage.outages import NotStored, Patience, StoreDown, StoreRefused

T = TypeVar("T")
SCHEMES = ("s3://", "gs://")
CHUNK_BYTES, LARGE_BYTES, UNSENT_BYTES = 2**24, 2**23, 2**28
# S3's client reads an error into the buffer of the read, and loses one that does not fit.
ERROR_BYTES = 2**12
# S3 gives an object's time to the second, and some servers list it more finely.
TIME_SLACK_NS = 2 * 10**9


class Entry(NamedTuple):
    size: int
    modified: int


def is_uri(location: object) -> bool:
    return isinstance(location, str) and location.startswith(SCHEMES)


def cache_folder() -> Path:
    if chosen := os.environ.get("RAYSFT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raysft"


class Store:
    """Each outage is waited out for `patience` seconds. Names are relative; "" is the URI itself."""

    def __init__(self, uri: str, patience: float = 60) -> None:
        self.uri, self.patience = uri.rstrip("/"), patience
        self._scheme, _, self._root = self.uri.partition("://")

    def listing(self, folder: str = "") -> dict[str, Entry]:
        """Every file below the folder, by its name within that folder."""
        from pyarrow.fs import FileSelector

        base = self._path(folder)
        selector = FileSelector(base, allow_not_found=True, recursive=True)
        found = self._tried(lambda files: files.get_file_info(selector))
        names = {info.path.removeprefix(f"{base}/"): info for info in found if info.is_file}
        # A store takes any name, and none may lead out of the folder that it is copied to.
        return {
            name: Entry(info.size, info.mtime_ns or 0)
            for name, info in sorted(names.items())
            if not name.startswith("/") and ".." not in name.split("/")
        }

    def entry(self, name: str) -> Entry | None:
        if "/" not in self._path(name):  # A bucket, which a role for its objects may not look at.
            return None
        info = self._tried(lambda files: files.get_file_info(self._path(name)))
        return Entry(info.size, info.mtime_ns or 0) if info.is_file else None

    def read(self, name: str) -> bytes | None:
        try:
            self._receive(name, content := io.BytesIO())
        except NotStored:
            return None
        return content.getvalue()

    def read_parts(self, name: str, offsets: list[int], length: int) -> list[bytes]:
        patience = Patience(self.patience)
        parts: list[bytes] = []

        def go_on(files: Any) -> None:
            stream = streams.open_seekable(files, self._path(name))
            with streams.breaks_as_outages(self._path(name)):
                for offset in offsets[len(parts) :]:
                    left = max(0, stream.size() - offset)
                    wanted = min(left, max(length, ERROR_BYTES))
                    if len(part := stream.read_at(wanted, offset) if left else b"") < wanted:
                        raise StoreDown(f"{self._uri(name)} arrived cut short.")
                    parts.append(part[:length])
                    patience.reached(len(parts))

        self._tried(go_on, patience)
        return parts

    def write(self, name: str, content: bytes) -> None:
        self._send(io.BytesIO(content), name)

    def upload(self, source: Path, name: str) -> None:
        with source.open("rb") as file:
            self._send(file, name)

    def download(
        self, name: str, target: Path, listed: Entry | None = None, grows: bool = False
    ) -> None:
        """With `listed`, only that version will do, and what an earlier call got of it is kept.
        A file that `grows` is only ever added to, so its versions may be mixed."""
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.new")
        try:
            with draft.open("ab" if listed else "wb") as file:
                self._receive(name, file, grows)
            if listed and not _is_same(self.entry(name), listed):
                draft.unlink()
                raise StoreRefused(
                    f"{self._uri(name)} changed while it was copied. Give the command again once "
                    "nothing writes there."
                )
            draft.replace(target)
        finally:
            if not listed:
                draft.unlink(missing_ok=True)

    def download_all(self, name: str, target: Path) -> None:
        """A file, or all that a folder holds."""
        files = self.listing(name)
        for inner in files:
            self.download(f"{name}/{inner}", target / inner)
        if not files:
            self.download(name, target)

    def delete(self, name: str) -> None:
        with suppress(NotStored):
            self._tried(lambda files: files.delete_file(self._path(name)))

    def delete_folder(self, name: str) -> None:
        try:
            self._tried(lambda files: files.delete_dir(self._path(name)))
        except NotStored:
            # On GCS one absent object gives this too, and hides any failure to delete the others.
            for inner in self.listing(name):
                self.delete(f"{name}/{inner}")

    def _receive(self, name: str, file: BinaryIO, grows: bool = False) -> None:
        """Goes on from the end of `file`, and starts it over if the object is replaced meanwhile."""
        patience, path, version = Patience(self.patience), self._path(name), None

        def cut_to(size: int) -> None:
            if size < file.tell():
                file.truncate(file.seek(size))

        def go_on(files: Any) -> None:
            nonlocal version
            download = streams.open_download(files, path, file.tell(), version)
            version = download.version
            cut_to(download.start)
            try:
                with streams.breaks_as_outages(path):
                    while chunk := download.stream.read(CHUNK_BYTES):
                        file.write(chunk)
                        patience.reached(file.tell())
            except OSError as error:
                if "DATA_LOSS" in str(error):  # GCS's checksum, of all that has come.
                    cut_to(0)
                raise
            # S3 reads each chunk from whatever is there at the time.
            if not grows and streams.version_of(files, path) != version:
                cut_to(0)
                raise StoreDown(f"{self._uri(name)} keeps changing while it is read.")
            if file.tell() < download.least_size:
                raise StoreDown(f"{self._uri(name)} arrived cut short.")

        self._tried(go_on, patience)

    def _send(self, file: BinaryIO, name: str) -> None:
        patience, size = Patience(self.patience), file.seek(0, os.SEEK_END)
        path, large = self._path(name), size >= LARGE_BYTES

        def send(files: Any) -> None:
            file.seek(0)
            chunk, unsent = file.read(CHUNK_BYTES), 0
            with streams.uploading(files, path) as stream:
                while chunk:
                    unsent += stream.write(chunk)
                    if unsent >= UNSENT_BYTES:  # Or S3's client would queue it all in memory.
                        stream.flush()
                        patience.reached(file.tell())
                        unsent = 0
                    chunk = file.read(CHUNK_BYTES)
            if large and (files.get_file_info(path).size or 0) < size:
                raise StoreDown(f"{self._uri(name)} arrived cut short.")

        self._tried(send, patience, large_upload=large)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name.strip('/')}".rstrip("/")

    def _uri(self, name: str) -> str:
        return f"{self._scheme}://{self._path(name)}"

    def _tried(
        self,
        action: Callable[[Any], T],
        patience: Patience | None = None,
        *,
        large_upload: bool = False,
    ) -> T:
        def once() -> T:
            with errors_sorted(self.uri):
                bucket = self._root.partition("/")[0]
                return action(client(self._scheme, bucket, large_upload=large_upload))

        return (patience or Patience(self.patience)).tried(once)


def copy_folder(store: Store, files: dict[str, Entry]) -> Path:
    """Named after all the files' sizes and times, so that a change at the store makes a new copy."""
    version = hashlib.sha256(json.dumps([store.uri, files]).encode()).hexdigest()[:32]
    return cache_folder() / "copies" / version / store.uri.rpartition("/")[2]


def cached_copy(
    store: Store, files: dict[str, Entry], wanted: Iterable[str], *, live: bool = False
) -> Path:
    """Each file as it was listed. Those of a run, which may be `live`, are taken as they come."""
    folder = copy_folder(store, files)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        for name in (name for name in wanted if not (folder / name).exists()):
            if live:
                with suppress(NotStored):
                    store.download(name, folder / name, grows=name.endswith(".jsonl"))
            else:
                store.download(name, folder / name, files[name])
    return folder


def _is_same(found: Entry | None, listed: Entry) -> bool:
    return (
        found is not None
        and found.size == listed.size
        and abs(found.modified - listed.modified) < TIME_SLACK_NS
    )
