"""Turns a data file's bytes into text, or refuses the whole file. No code page is guessed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from orchestrator.errors import InputError
from orchestrator.files.text import MARK_UNDECODABLE, first_undecodable, marked_encoding

PIECE = 2**20
WIDE = ("utf-16", "utf-32")
# In a code page, a line with a word or two in it is now and then valid UTF-8 by chance.
MOST_LINES_BY_CHANCE, MOST_BYTES_BY_CHANCE = 0.2, 12
REMEDY = (
    "Save it as UTF-8, or name its encoding in data.encoding, such as cp1252 (Western), "
    "cp1251 (Cyrillic), gb18030 (Chinese) or utf-16-le."
)


@contextmanager
def data_text(raw: io.BufferedReader, path: Path, declared: str | None) -> Iterator[TextIO]:
    """`declared` is data.encoding, which is for files that have no mark and are not UTF-8."""
    marked = marked_encoding(raw)
    if marked in ("utf-16-le", "utf-16-be") and (declared or "").startswith("utf-32"):
        marked = None  # Its NULs are those of UTF-32.
    encoding = marked or _unmarked_encoding(raw, path, declared)
    try:
        with _text(raw, encoding, "strict") as file:
            yield file
    except UnicodeError:
        name = encoding.removesuffix("-sig").upper()
        remedy = "It begins as such, so mend that line, or save it anew." if marked else REMEDY
        line = _first_undecodable_line(raw, encoding)
        raise InputError(f"{path}:{line}: not {name} text. {remedy}") from None


def _unmarked_encoding(raw: io.BufferedReader, path: Path, declared: str | None) -> str:
    # UTF-16 is valid UTF-8 for many alphabets, but each of its spaces and line ends holds a NUL.
    start = raw.peek()
    if declared and declared.startswith(("utf-8", *WIDE) if 0 in start else "utf-8"):
        return declared
    if start.count(0) > max(1, len(start) / 100):
        raise InputError(f"{path}:1: not UTF-8 text. {REMEDY}")
    return declared if declared and not _is_utf8(raw, path, declared) else "utf-8"


def _is_utf8(raw: io.BufferedReader, path: Path, declared: str) -> bool:
    """Refuses a file that is so only in part, as either reading would garble some rows."""
    utf8_lines = other_lines = first_other = 0
    most_bytes, clearest = 0, 0
    for number, text in _pieces(raw, "utf-8"):
        if text.isascii():
            continue
        if first_undecodable(text) is not None:
            other_lines, first_other = other_lines + 1, first_other or number
            continue
        utf8_lines += 1
        if (size := len(text.encode()) - len(text.encode("ascii", "ignore"))) > most_bytes:
            most_bytes, clearest = size, number
    if not other_lines:
        # Some encodings, such as iso2022_jp, spell everything in ASCII's bytes.
        return bool(utf8_lines) or declared.startswith(WIDE)
    if utf8_lines > MOST_LINES_BY_CHANCE * other_lines or most_bytes > MOST_BYTES_BY_CHANCE:
        raise InputError(
            f"{path}:{first_other}: not UTF-8 text, though line {clearest} is, which "
            f"data.encoding={declared} would garble. Save all its lines in one encoding."
        )
    return False


def _first_undecodable_line(raw: io.BufferedReader, encoding: str) -> int:
    bad = (n for n, text in _pieces(raw, encoding) if first_undecodable(text) is not None)
    try:
        return next(bad, 1)
    except UnicodeError:  # Python's utf-16 takes no file without a mark.
        return 1


def _pieces(raw: io.BufferedReader, encoding: str) -> Iterator[tuple[int, str]]:
    """Lines with their numbers; a long one comes in several pieces."""
    number = 1
    with _text(raw, encoding, MARK_UNDECODABLE) as file:
        while piece := file.readline(PIECE):
            yield number, piece
            number += piece.endswith("\n")


@contextmanager
def _text(raw: io.BufferedReader, encoding: str, errors: str) -> Iterator[TextIO]:
    """Reads from the start, and leaves `raw` open."""
    raw.seek(0)
    file = io.TextIOWrapper(raw, encoding, errors)
    try:
        yield file
    finally:
        if not raw.closed:
            file.detach()
