"""The value of a word, where the script's own text decides it, and otherwise what it waits for."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.importers.shell.arithmetic import integer_of
from orchestrator.importers.shell.tokens import DEEPEST, Part, Scanner

MOST_EXPANDED = 4 * 2**20
REFERENCE = re.compile(r"(\w+|[@*#?$!])(?:\[([@*]|\d{1,4})\])?(?:(:?[-=?])(.*))?", re.DOTALL)
NAME = re.compile(r"\b[A-Za-z_]\w*")
ARGUMENTS = "the arguments that the script is started with"
BLANKS = re.compile(r"[ \t\n]+")


@dataclass(frozen=True)
class Word:
    text: str
    """With `unknown`, only the parts that are known."""
    line: int
    unknown: str | None = None
    """What would have to run, or be set outside the script. It never quotes an argument."""


class Expander:
    def __init__(self, source: str) -> None:
        self.variables: dict[str, list[Word]] = {}
        """A plain variable is an array of one."""
        self.defaulted: dict[str, int] = {}
        """The names whose `${NAME:-default}` was taken, with the line."""
        self._source = source
        self._expanded = self._depth = 0

    def fields(self, parts: Sequence[Part], line: int) -> list[Word]:
        """As a command's arguments: what is expanded outside quotes is split at blanks."""
        groups: list[list[Word]] = [[]]
        for part in parts:
            for index, value in enumerate(self._values(part, line)):
                if index:
                    groups.append([])
                if part.quoted or part.kind == "text" or value.unknown:
                    groups[-1].append(value)
                    continue
                pieces = [[Word(text, line)] if text else [] for text in BLANKS.split(value.text)]
                groups[-1] += pieces[0]
                groups += pieces[1:]
        return [joined(group, line) for group in groups if group]

    def single(self, parts: Sequence[Part], line: int) -> Word:
        """As an assignment's value, which is never split."""
        return joined([joined(self._values(part, line), line, " ") for part in parts], line)

    def _values(self, part: Part, line: int) -> list[Word]:
        if part.kind == "text":
            return [Word(part.text, line)]
        self._depth += 1
        if self._depth > DEEPEST:
            raise InputError(f"{self._source}:{line}: nested over {DEEPEST} deep.")
        is_variable = part.kind == "variable"
        values = self._variable(part.text, line) if is_variable else [self._output(part.text, line)]
        self._depth -= 1
        # A word costs far more than a letter does.
        self._expanded += sum(len(value.text) + 16 * value.text.count(" ") + 16 for value in values)
        if self._expanded > MOST_EXPANDED:
            raise InputError(f"{self._source}:{line}: its variables expand to too much text.")
        return values

    def _variable(self, reference: str, line: int) -> list[Word]:
        if not (found := REFERENCE.fullmatch(reference)):
            return [Word("", line, "a ${...} that edits its value, which only a shell can do")]
        name, index, operator, default = found.groups()
        values = self.variables.get(name)
        if values is not None and index not in ("@", "*"):
            values = values[int(index or 0) :][:1]
        blank = values is not None and not any(word.text or word.unknown for word in values)
        if operator and "?" not in operator and (values is None or (blank and ":" in operator)):
            if values is None:
                self.defaulted.setdefault(name, line)
            values = [self.single(Scanner(default, self._source, line).whole(), line)]
            if "=" in operator:
                self.variables[name] = values
        if values is None:
            unset = f"${name}, which the script does not set"
            return [Word("", line, ARGUMENTS if name in "@*" else unset)]
        return values

    def _output(self, script: str, line: int) -> Word:
        """Sums and the script's own folder follow from the text. Other commands are only named."""
        if script.startswith("(") and script.endswith(")"):
            return self._sum(script[1:-1], line)
        words: list[Word] = []
        for token in Scanner(script, self._source, line).tokens():
            words += (
                [Word(token.operator, line)] if token.operator else self.fields(token.parts, line)
            )
        texts = [word.text for word in words]
        if texts[:1] in (["expr"], ["dirname"]) and (whole := joined(words, line)).unknown:
            return whole
        match [] if any(word.unknown for word in words) else texts:
            case [] if not words:
                return Word("", line)
            case ["expr", *terms] if (number := integer_of(" ".join(terms))) is not None:
                return Word(str(number), line)
            case ["dirname", path]:
                return Word(posixpath.dirname(path) or ".", line)
            case ["cd", path, "&&" | ";", "pwd"] | ["realpath", path] | ["readlink", "-f", path]:
                return Word(path, line)
            case ["which", program]:
                return Word(program, line)
            case ["pwd"]:
                return Word(".", line)
        program = texts[0] if re.fullmatch(r"[\w./-]{1,30}", texts[0]) else "a command"
        return Word("", line, f"$({program} ...), which would have to run")

    def _sum(self, expression: str, line: int) -> Word:
        named = re.sub(rf"(?<![${{]){NAME.pattern}", r"${\g<0>}", expression)
        terms = self.single(Scanner(named, self._source, line).whole(), line)
        if terms.unknown:
            return terms
        if (number := integer_of(terms.text)) is None:
            return Word("", line, "a $((...)) that is more than + - * / and %")
        return Word(str(number), line)


def joined(words: Sequence[Word], line: int, gap: str = "") -> Word:
    unknown = next((word.unknown for word in words if word.unknown), None)
    return Word(gap.join(word.text for word in words), line, unknown)
