"""Opens users' text files, however their editor encoded them."""

import codecs
import hashlib
import io
from pathlib import Path

from orchestrator.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Undecodable bytes arrive as a lone surrogate, so that a message can name their line.
MARK_UNDECODABLE = "raysft.mark"
codecs.register_error(MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


def marked_encoding(raw: io.BufferedReader) -> str | None:
    """The encoding that a file's first bytes declare: a byte order mark, or the NULs of UTF-16."""
    start = raw.peek(4)[:4]
    for mark, encoding in BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) == 4 and b"\0\0" in (start[::2], start[1::2]):
        return "utf-16-le" if start[0] else "utf-16-be"
    return None


def first_undecodable(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def read_small_text(path: Path, limit: int = 2**20) -> str:
    raw = open_bytes(path)
    with io.TextIOWrapper(raw, marked_encoding(raw) or "utf-8", MARK_UNDECODABLE) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path}: over {limit // 2**20} MiB, too large to be the file meant here.")
    if (position := first_undecodable(text)) is not None:
        line = text.count("\n", 0, position) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.")
    return text


def file_sha256(path: Path) -> str:
    with open_bytes(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
