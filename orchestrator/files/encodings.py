"""Turns a user's file into text, or refuses the whole file. No encoding is guessed."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from orchestrator.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
WIDE = ("utf-16", "utf-32")
PIECE = 2**20
# In a code page, a line with a word or two in it is now and then valid UTF-8 by chance.
MOST_LINES_BY_CHANCE, MOST_BYTES_BY_CHANCE = 0.2, 12
# Undecodable bytes arrive as a lone surrogate, so that a message can name their line.
MARK_UNDECODABLE, SURROGATE = "raysft.mark", re.compile("[\ud800-\udfff]")
codecs.register_error(MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


@contextmanager
def decoded(
    raw: io.BufferedReader, path: Path, remedy: str, declared: str | None = None
) -> Iterator[TextIO]:
    """`declared` is data.encoding, which is for files that have no mark and are not UTF-8."""
    start = raw.peek()
    if encoding := next(
        (e for e, marks in BYTE_ORDER_MARKS.items() if start.startswith(marks)), ""
    ):
        remedy = "It begins as such, so mend that line, or save it anew."
    # UTF-16 is valid UTF-8 for many alphabets, but each of its spaces and line ends holds a NUL.
    elif declared and declared.startswith(("utf-8", *WIDE) if 0 in start else "utf-8"):
        encoding = declared
    elif start.count(0) > max(1, len(start) / 100):
        raise InputError(f"{path}:1: not UTF-8 text. {remedy}")
    else:
        encoding = declared if declared and not _is_utf8(raw, path, declared) else "utf-8"
    try:
        with _text(raw, encoding, "strict") as file:
            yield file
    except UnicodeError:
        name, line = encoding.removesuffix("-sig").upper(), _first_undecodable_line(raw, encoding)
        raise InputError(f"{path}:{line}: not {name} text. {remedy}") from None


def _is_utf8(raw: io.BufferedReader, path: Path, declared: str) -> bool:
    """Refuses a file that is so only in part, as either reading would garble some rows."""
    utf8_lines = other_lines = first_other = 0
    most_bytes, clearest = 0, 0
    for number, text in _pieces(raw, "utf-8"):
        if text.isascii():
            continue
        if SURROGATE.search(text):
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
    bad = (n for n, text in _pieces(raw, encoding) if SURROGATE.search(text))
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
