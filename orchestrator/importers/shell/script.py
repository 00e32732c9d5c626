"""Follows a script's assignments from top to bottom, to give each command its words and environment."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.importers.shell.expansion import Expander, Word, joined
from orchestrator.importers.shell.tokens import DEEPEST, Part, Scanner, Token

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.ASCII | re.DOTALL)
OPENERS = {"if", "for", "while", "until", "case", "select", "{"}
CLOSERS = {"fi", "done", "esac", "}"}
BRANCHES = {"else", "elif"}
KEYWORDS = OPENERS | CLOSERS | BRANCHES | {"then", "do", "!"}
DECLARATIONS = {"export", "declare", "local", "readonly", "typeset"}


@dataclass
class Command:
    words: list[Word]
    assigned: dict[str, Word]
    """The variables that are set in front of it."""


@dataclass
class _Block:
    opener: str
    line: int
    before: dict[str, list[Word] | None] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)


class Script:
    def __init__(self, text: str, source: str, path: Path | None = None) -> None:
        self.expander = Expander(source)
        self.folder = ""
        """Where `cd` has led, as it was written."""
        self._source, self._tokens = source, Scanner(text, source).tokens()
        self._exported: dict[str, None] = {}
        self._export_all = False
        self._blocks: list[_Block] = []
        known = {"HOME": "~", "PWD": "."}
        if path is not None:
            known |= dict.fromkeys(("0", "BASH_SOURCE"), str(path.absolute()))
        self.expander.variables |= {name: [Word(value, 0)] for name, value in known.items()}

    def environment(self, command: Command) -> dict[str, Word]:
        """Of the command that was given last."""
        variables = self.expander.variables
        exported = {name: variables[name][0] for name in self._exported if variables.get(name)}
        return exported | command.assigned

    def commands(self) -> Iterator[Command]:
        certain = True
        for tokens, ending in self._statements():
            tokens = self._past_keywords(tokens)
            if not certain:
                self._open("&&", ending.line)
            if command := self._follow(tokens):
                yield command
            if not certain:
                self._close()
            if tokens or ending.operator != "\n":
                # What follows `&&` is sure to run only after what cannot fail.
                harmless = command is None or command.words[0].text in ("source", ".", "conda")
                chained = ending.operator in ("&&", "||")
                certain = not chained or (certain and harmless and ending.operator == "&&")
            if ending.operator == "(":
                self._open("(", ending.line)
            elif ending.operator == ")" and self._blocks and self._blocks[-1].opener == "(":
                self._close()
            elif ending.operator == ";;":
                self._next_branch()

    def _statements(self) -> Iterator[tuple[list[Token], Token]]:
        """Simple commands without their redirections, each with the operator that ends it."""
        tokens: list[Token] = []
        for token in self._tokens:
            if not token.operator:
                tokens.append(token)
            elif "<" in token.operator or ">" in token.operator:
                next(self._tokens, None)
            elif token.operator == "(" and tokens and re.fullmatch(r"\w+\+?=", tokens[-1].bare):
                items = takewhile(lambda item: item.operator != ")", self._tokens)
                tokens[-1] = replace(tokens[-1], items=list(items))
            else:
                yield tokens, token
                tokens = []
        yield tokens, Token(0, operator="\n")

    def _past_keywords(self, tokens: list[Token]) -> list[Token]:
        start = 2 if tokens and tokens[0].bare == "function" else 0
        while start < len(tokens) and (keyword := tokens[start].bare) in KEYWORDS:
            line, start = tokens[start].line, start + 1
            if keyword in OPENERS:
                self._open(keyword, line)
            elif keyword in BRANCHES:
                self._next_branch()
            elif keyword in CLOSERS and self._blocks:
                self._close()
            if keyword in ("for", "select") and start < len(tokens):
                self._forget(tokens[start].bare, line, "which changes with the loop")
                return []
        return tokens[start:]

    def _follow(self, tokens: list[Token]) -> Command | None:
        if tokens and tokens[0].bare in DECLARATIONS:
            exports = tokens[0].bare == "export" or any(token.bare == "-x" for token in tokens)
            for token in tokens[1:]:
                name = self._assign(token) if ASSIGNMENT.match(token.bare) else token.bare
                if exports:
                    self._exported[name] = None
            return None
        count = next((i for i, t in enumerate(tokens) if not ASSIGNMENT.match(t.bare)), len(tokens))
        words = self._words(tokens[count:])
        if not words:
            for token in tokens[:count]:
                self._assign(token)
            return None
        if self._follow_builtin(words):
            return None
        # These last for one command, whose own words do not see them.
        self._open("", words[0].line)
        names = [self._assign(token) for token in tokens[:count]]
        assigned = {n: joined(self.expander.variables[n], tokens[0].line) for n in names}
        self._next_branch()
        self._blocks.pop()
        return Command(words, assigned)

    def _words(self, tokens: list[Token]) -> list[Word]:
        return [word for token in tokens for word in self.expander.fields(token.parts, token.line)]

    def _follow_builtin(self, words: list[Word]) -> bool:
        match [word.text for word in words]:
            case ["cd", folder, *_] if not words[1].unknown:
                self.folder = posixpath.normpath(
                    folder if folder.startswith("~") else posixpath.join(self.folder, folder)
                )[-4096:]
            case ["set", *options]:
                self._export_all |= any(re.fullmatch(r"-\w*a\w*|allexport", o) for o in options)
            case ["unset", *names]:
                for name in names:
                    self._set(name, [])
            case ["read", *names]:
                for name in names:
                    self._forget(name, words[0].line, "which the script reads as it runs")
            case _:
                return False
        return True

    def _assign(self, token: Token) -> str:
        found = ASSIGNMENT.match(token.bare)
        assert found is not None
        name, appends, start = found.groups()
        old = [Part("variable", f"{name}[@]", quoted=True)]
        parts = old if appends and name in self.expander.variables else []
        if token.items is not None:
            values = self._words([Token(token.line, tuple(parts)), *token.items])
        else:
            parts = [*parts, Part("text", start, quoted=False), *token.parts[1:]]
            values = [self.expander.single(parts, token.line)]
        self._set(name, values)
        if self._export_all:
            self._exported[name] = None
        return name

    def _set(self, name: str, values: list[Word]) -> None:
        if self._blocks:
            self._blocks[-1].before.setdefault(name, self.expander.variables.get(name))
            self._blocks[-1].changed.add(name)
        self.expander.variables[name] = values

    def _forget(self, name: str, line: int, why: str) -> None:
        self._set(name, [Word("", line, f"${name}, {why}")])

    def _open(self, opener: str, line: int) -> None:
        if len(self._blocks) > DEEPEST:
            raise InputError(f"{self._source}:{line}: nested over {DEEPEST} deep.")
        self._blocks.append(_Block(opener, line))

    def _next_branch(self) -> None:
        before = self._blocks[-1].before if self._blocks else {}
        while before:
            name, values = before.popitem()
            self.expander.variables.pop(name, None)
            if values is not None:
                self.expander.variables[name] = values

    def _close(self) -> None:
        """Whether the block ran is not known, so neither is anything that it set."""
        self._next_branch()
        block = self._blocks.pop()
        for name in block.changed if block.opener != "(" else ():
            self._forget(name, block.line, f"which is set under a condition (line {block.line})")
