"""pyarrow's streams on S3 and GCS, opened so that a failure is neither hidden nor committed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from trainers.storage.outages import StoreDown


class Version(NamedTuple):
    size: int
    mark: object


class Download(NamedTuple):
    stream: Any
    version: Version
    start: int
    least_size: int


def version_of(files: Any, path: str) -> Version:
    if files.type_name == "gcs":
        info = files.get_file_info(path)
        return Version(info.size or 0, info.mtime_ns)
    return _version_in(files.open_input_file(path))  # S3's times are too coarse, but it has ETags.


def open_download(files: Any, path: str, have: int, of_version: Version | None) -> Download:
    """It starts after the bytes that we `have`, unless they are of another version."""

    def start_in(version: Version) -> int:
        # A range that starts at the end is an error, so the last byte is read again.
        return max(0, min(have, version.size - 1)) if of_version in (None, version) else 0

    if files.type_name != "gcs":
        stream = files.open_input_file(path)
        stream.seek(start := start_in(version := _version_in(stream)))
        return Download(stream, version, start, version.size)
    start = start_in(version := version_of(files, path))
    stream = files.open_input_stream(path, compression=None)
    # GCS unpacks such an object as it sends it, so it has no offsets, and another size.
    if not start or stream.metadata().get("Content-Encoding") == b"gzip":
        return Download(stream, version, 0, 0)
    with breaks_as_outages(path):
        (stream := files.open_input_file(path)).seek(start)
    return Download(stream, version, start, version.size)


def open_seekable(files: Any, path: str) -> Any:
    """A seekable GCS file makes its first request while it holds the GIL, and takes any failure of
    it for "closed". So a plain stream goes first, which does neither."""
    if files.type_name == "gcs":
        files.open_input_stream(path, compression=None)
    return files.open_input_file(path)


@contextmanager
def breaks_as_outages(path: str) -> Iterator[None]:
    """For a stream that has opened. GCS closes one that fails, and calls an object absent when it
    was replaced, or when its upload's session is lost. The next try tells if the cause lasts."""
    try:
        yield
    except (ValueError, FileNotFoundError):
        raise StoreDown(f"The transfer of {path} broke off.") from None


@contextmanager
def uploading(files: Any, path: str) -> Iterator[Any]:
    stream = files.open_output_stream(path, compression=None)
    with breaks_as_outages(path):
        try:
            yield stream
            stream.tell()  # It raises if the stream has failed, where closing would say nothing.
        except BaseException:
            # pyarrow cannot abort: it commits what it has, which must not pass for the file.
            with suppress(Exception):
                if not stream.closed:
                    stream.close()
                    files.delete_file(path)
            raise
        stream.close()


def _version_in(stream: Any) -> Version:
    return Version(stream.size(), stream.metadata())
