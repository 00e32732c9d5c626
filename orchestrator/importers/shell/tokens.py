"""Cuts a script into words and operators. Expansions are kept as they are written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.errors import InputError

DEEPEST = 16
# A no-break space is a word's letter to the shell, but is only ever pasted in by accident.
GAP = re.compile(r"(?:[ \t\u00a0]+|\\\n)*(?:#[^\n]*)?")
HERE_DOCUMENT = re.compile(r"<<(?!<)-?[ \t]*['\"\\]?([\w.-]+)['\"]?")
OPERATOR = re.compile(r"\d{0,2}(?:<<<|>>|[<>]&?)|&>>?|&&|\|\||;;|\|&|[;&|()\n]")
BARE = re.compile(r"[^ \t\u00a0\n;&|()<>'\"\\$`]+")
IN_QUOTES = re.compile(r"[^\"\\$`]+")
VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])", re.ASCII)
UNREMARKABLE = re.compile(r"[^\\'\"(){}`$]*")
CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`", "'": "'"}


@dataclass(frozen=True)
class Part:
    kind: str
    """`text`, or the inside of `${ }` (`variable`) or `$( )` (`command`)."""
    text: str
    quoted: bool


@dataclass(frozen=True)
class Token:
    line: int
    parts: tuple[Part, ...] = ()
    operator: str = ""
    items: list["Token"] | None = None
    """Of the array that it assigns."""

    @property
    def bare(self) -> str:
        """Its first letters, as far as they are neither quoted nor expanded."""
        plain = self.parts and self.parts[0].kind == "text" and not self.parts[0].quoted
        return self.parts[0].text if plain else ""


class Scanner:
    def __init__(self, text: str, source: str, line: int = 1) -> None:
        self._text, self._source = text, source
        self._at = self._counted = 0
        self._line = line

    def tokens(self) -> Iterator[Token]:
        markers: list[str] = []
        while self._take(GAP) and self._at < len(self._text):
            line = self._current_line()
            if found := self._take(HERE_DOCUMENT):
                markers.append(found[1])
            elif found := self._take(OPERATOR):
                yield Token(line, operator=found[0])
                while found[0] == "\n" and markers:
                    self._skip_here_document(markers.pop(0))
            else:
                yield Token(line, tuple(self._parts(quoted=False)))

    def whole(self) -> tuple[Part, ...]:
        """All of the text as one word, as the default in `${NAME:-default}` is read."""
        parts: list[Part] = []
        while True:
            parts += self._parts(quoted=False)
            if self._at >= len(self._text):
                return tuple(parts)
            parts.append(Part("text", self._text[self._at], quoted=False))
            self._at += 1

    def _parts(self, *, quoted: bool) -> Iterator[Part]:
        text = self._text
        while self._at < len(text):
            start = self._at
            letter, following = text[start], text[start + 1 : start + 2]
            if found := self._take(IN_QUOTES if quoted else BARE):
                yield Part("text", found[0], quoted)
            elif letter == "\\":
                self._at += 2
                if following not in ("\n", ""):
                    kept = "\\" if quoted and following not in '$`"\\' else ""
                    yield Part("text", kept + following, quoted=True)
            elif found := self._take(VARIABLE):
                yield Part("variable", found[1], quoted)
            elif letter == "`":
                yield Part("command", self._enclosed(start), quoted)
            elif letter == "$" and following in ("(", "{"):
                kind = "command" if following == "(" else "variable"
                yield Part(kind, self._enclosed(start + 1), quoted)
            elif letter == "$" and following == "'" and not quoted:
                escaped = self._enclosed(start + 1)
                yield Part("text", escaped.replace("\\n", "\n").replace("\\t", "\t"), quoted=True)
            elif letter == "$":
                self._at += 1
                yield Part("text", "$", quoted)
            elif letter == "'":
                yield Part("text", self._enclosed(start), quoted=True)
            elif letter == '"' and not quoted:
                end = self._closing(start, 0)
                self._at += 1
                inner = list(self._parts(quoted=True))
                yield from inner or [Part("text", "", quoted=True)]
                self._at = end + 1
            else:
                return

    def _enclosed(self, start: int) -> str:
        self._at = self._closing(start, 0) + 1
        return self._text[start + 1 : self._at - 1]

    def _closing(self, start: int, depth: int) -> int:
        text, opener, at = self._text, self._text[start], start + 1
        if depth > DEEPEST:
            raise self._error(f"nested over {DEEPEST} deep")
        if opener == "'" and (end := text.find("'", at)) >= 0:
            return end
        while opener != "'" and (gap := UNREMARKABLE.match(text, at)) and gap.end() < len(text):
            at = gap.end()
            letter = text[at]
            if letter == CLOSERS[opener]:
                return at
            if letter == "\\":
                at += 1
            elif opener != "`" and text.startswith(("$(", "${"), at):
                at = self._closing(at + 1, depth + 1)
            elif letter in {"(": "('\"`", "{": "'\"`", '"': "`", "`": ""}[opener]:
                at = self._closing(at, depth + 1)
            at += 1
        raise self._error(f"a {opener} is never closed")

    def _skip_here_document(self, marker: str) -> None:
        end = re.compile(rf"^\t*{re.escape(marker)}$", re.MULTILINE).search(self._text, self._at)
        self._at = end.end() if end else len(self._text)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _current_line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._source}:{self._current_line()}: {problem}.")
