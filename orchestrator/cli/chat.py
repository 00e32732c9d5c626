"""Reads prompts from a person or a pipe. Answers go to stdout, and all else to stderr."""

import io
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from orchestrator.cli.display.chat import showing
from orchestrator.cli.terminal import Terminal
from orchestrator.errors import InputError
from orchestrator.files.encodings import SURROGATE
from orchestrator.templates.conversation import BadRow

if TYPE_CHECKING:
    from orchestrator.chat.session import Session

LONGEST_LINE = 2**24
NEW = "/new"


def converse(session: "Session", terminal: Terminal) -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        _take_turns(session, terminal)
    else:
        _answer_lines(session)


def _take_turns(session: "Session", terminal: Terminal) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` its editing keys.
    terminal.say(f"{NEW} forgets the conversation, Ctrl-C stops an answer, Ctrl-D leaves.", "dim")
    while True:
        try:
            line = input("> ") if sys.stdout.isatty() else terminal.console.input("> ")
        except EOFError:
            terminal.say("")
            return
        if line.strip() == NEW:
            session.history.clear()
        elif line.strip():
            try:
                _check(line)
                session.go_on(line, showing)
            except BadRow as problem:
                terminal.error(f"{problem}. {NEW} starts again.")
            except KeyboardInterrupt:
                terminal.say("(Stopped; that turn is forgotten.)", "dim")


def _answer_lines(session: "Session") -> None:
    """Each line is a conversation of its own."""
    lines = iter(lambda: sys.stdin.readline(LONGEST_LINE + 1), "")
    for number, raw in enumerate(lines, 1):
        if not (line := raw.lstrip("\ufeff").rstrip("\r\n")).strip():
            continue
        try:
            _check(raw)
            session.answer_alone(line, showing)
        except BadRow as problem:
            raise InputError(f"stdin:{number}: {problem}.") from None


def _check(line: str) -> None:
    if len(line) > LONGEST_LINE:
        raise BadRow(f"the line is over {LONGEST_LINE // 2**20} MiB")
    if SURROGATE.search(line) or "\0" in line:
        raise BadRow("not UTF-8 text")
