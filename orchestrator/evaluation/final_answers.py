"""Finds the result that a worked answer comes to, and spells equal values alike."""

import re
import unicodedata
from fractions import Fraction

import regex

BOXED = regex.compile(r"\\boxed\s*(\{((?:[^{}]++|(?1))*)\})")
DECIMAL = r"(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|\.\d++"
NUMBER = re.compile(
    rf"(?<![\w.])(?:(?<![)\]])-)?\$?(?:{DECIMAL})(?:[eE][-+]?\d{{1,3}})?(?:/\d+)?", re.ASCII
)
MARKED = re.compile(r"(?:####|\banswer(?: is:?|\*{0,2}:))[\s*]*([^\n]*)", re.IGNORECASE)
FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
DECORATION = re.compile(r"\\(?:left|right|[,;! $%()\[\]])|\^\{?\\circ\}?|[$%\s*]|\.\s*\Z")
WORDED = re.compile(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}")
LONGEST = 200


def stated_value(text: str) -> str | None:
    """Of a reference, which must leave no doubt: it is boxed, ends in a marked number, or is one."""
    if boxes := BOXED.findall(text):
        return _spelled(boxes[-1][1])
    marked = MARKED.search(text.rstrip().rpartition("\n")[2])
    return _number(marked[1] if marked else text)


def given_value(text: str) -> str | None:
    """Of an answer, which may also just end in a sentence with its result."""
    if BOXED.search(text) or _number(text):
        return stated_value(text)
    text = _plain(text)
    marked = (NUMBER.search(rest) for rest in reversed(MARKED.findall(text)))
    found = next((match[0] for match in marked if match), None)
    return _number(found or next(reversed(NUMBER.findall(text)), ""))


def _spelled(expression: str) -> str:
    unitless = _number(WORDED.sub("", expression))
    plain = DECORATION.sub("", WORDED.sub(r"\1", expression))
    return unitless or re.sub(r"\\[dt]frac", r"\\frac", plain)


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("{,}", ",")
    return FRACTION.sub(lambda parts: "/".join(filter(None, parts.groups())), text)


def _number(text: str) -> str | None:
    if len(text) > LONGEST or re.search(r"\d\s+\d", text):
        return None
    if not NUMBER.fullmatch(bare := DECORATION.sub("", _plain(text))):
        return None
    top, _, bottom = bare.replace(",", "").partition("/")
    return str(Fraction(top) / int(bottom or 1)) if int(bottom or 1) else None
