"""Folders on S3 and Google Cloud Storage, through pyarrow. Driver and workers both use this."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

T = TypeVar("T")
SCHEMES = ("s3://", "gs://")
CHUNK_BYTES, LONGEST_PAUSE = 2**24, 15
# Waiting mends none of these.
REFUSED = re.compile(
    r"ACCESS_DENIED|NO_SUCH_BUCKET|ACCESS_KEY|SIGNATURE|PERMISSION_DENIED|UNAUTHENTICATED|"
    r"[Bb]ucket .* not found|HTTP status 40[13]"
)


class StoreDown(Exception):
    """The store did not answer for as long as it was given."""


class StoreRefused(Exception):
    """The store answered that the bucket, the object or the right to it is lacking."""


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
    """Each call is tried again for `patience` seconds. Names are relative; "" is the URI itself."""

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
        info = self._tried(lambda files: files.get_file_info(self._path(name)))
        return Entry(info.size, info.mtime_ns or 0) if info.is_file else None

    def read(self, name: str) -> bytes | None:
        def read(files: Any) -> bytes | None:
            try:
                with files.open_input_file(self._path(name)) as stream:
                    return bytes(stream.read())
            except FileNotFoundError:
                return None

        return self._tried(read)

    def read_parts(self, name: str, offsets: list[int], length: int) -> list[bytes]:
        def read(files: Any) -> list[bytes]:
            with files.open_input_file(self._path(name)) as stream:
                return [stream.read_at(length, offset) for offset in offsets]

        return self._tried(read)

    def write(self, name: str, content: bytes) -> None:
        def write(files: Any) -> None:
            with files.open_output_stream(self._path(name), compression=None) as stream:
                stream.write(content)

        self._tried(write)

    def upload(self, source: Path, name: str) -> None:
        def upload(files: Any) -> None:
            size = source.stat().st_size
            with (
                source.open("rb") as file,
                files.open_output_stream(self._path(name), compression=None) as stream,
            ):
                shutil.copyfileobj(file, stream, CHUNK_BYTES)
            # pyarrow commits what it has when a stream is closed, whatever went wrong before.
            if files.get_file_info(self._path(name)).size < size:
                raise OSError(f"{name} arrived cut short")

        self._tried(upload)

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.new")

        def download(files: Any) -> None:
            with files.open_input_file(self._path(name)) as stream, draft.open("wb") as file:
                shutil.copyfileobj(stream, file, CHUNK_BYTES)

        self._tried(download)
        draft.replace(target)

    def download_all(self, name: str, target: Path) -> None:
        """A file, or all that a folder holds."""
        files = self.listing(name)
        for inner in files:
            self.download(f"{name}/{inner}", target / inner)
        if not files:
            self.download(name, target)

    def delete(self, name: str) -> None:
        self._tried(lambda files: _unless_absent(files.delete_file, self._path(name)))

    def delete_folder(self, name: str) -> None:
        self._tried(lambda files: _unless_absent(files.delete_dir, self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name.strip('/')}".rstrip("/")

    def _tried(self, action: Callable[[Any], T]) -> T:
        from pyarrow import ArrowException

        deadline, pause = time.monotonic() + self.patience, 0.5
        while True:
            try:
                return action(_file_system(self._scheme, self._root.partition("/")[0]))
            except (OSError, ArrowException) as error:
                from_store = isinstance(error, FileNotFoundError) or "google::cloud" in str(error)
                if getattr(error, "errno", None) and not from_store:
                    raise  # This machine's disk.
                cause = str(error).strip().splitlines()[0][-300:]
                if isinstance(error, FileNotFoundError | PermissionError) or REFUSED.search(cause):
                    raise StoreRefused(
                        f"{self.uri}: {cause.rstrip('.')}. Check the name, and this machine's credentials."
                    ) from None
                if time.monotonic() + pause > deadline:
                    raise StoreDown(f"{self.uri} does not answer: {cause}") from None
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)


def cached_copy(store: Store, files: dict[str, Entry], wanted: Iterable[str]) -> Path:
    """Named after all the files' sizes and times, so that a change at the store makes a new copy."""
    version = hashlib.sha256(json.dumps([store.uri, files]).encode()).hexdigest()[:32]
    folder = cache_folder() / "copies" / version / store.uri.rpartition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        for name in wanted:
            if not (folder / name).exists():
                store.download(name, folder / name)
    return folder


def _unless_absent(delete: Callable[[str], None], path: str) -> None:
    try:
        delete(path)
    except FileNotFoundError:
        return


def _file_system(scheme: str, bucket: str) -> Any:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") if scheme == "s3" else ()
    return _connect(scheme, bucket, next(filter(None, map(os.environ.get, names)), None))


@cache
def _connect(scheme: str, bucket: str, endpoint: str | None) -> Any:
    from pyarrow import fs

    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=10))
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        region=(region or "us-east-1") if endpoint else fs.resolve_s3_region(bucket),
        endpoint_override=endpoint,
        connect_timeout=5,
        request_timeout=30,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )
