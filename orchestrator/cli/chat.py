"""Reads prompts from a person or a pipe. Answers go to stdout, and all else to stderr."""

import io
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.chat.prompts import conversation_in, trained_system_prompt, turn
from orchestrator.cli.display.chat import showing
from orchestrator.cli.terminal import Terminal
from orchestrator.errors import InputError
from orchestrator.files.text import first_undecodable
from orchestrator.runs.result import open_result
from orchestrator.templates.conversation import BadRow, Conversation

if TYPE_CHECKING:
    from orchestrator.chat.session import Session

CHANGEABLE = ("model.path", "model.dtype", "parallel.device")
LONGEST_LINE, LONGEST_SHOWN = 2**24, 200
NEW = "/new"


def chat_with_run(
    path: Path,
    overrides: Sequence[str] | Mapping[str, Any],
    terminal: Terminal,
    *,
    with_base: bool,
    system: str | None,
    max_new_tokens: int,
) -> None:
    result = open_result(path, overrides, "chat", CHANGEABLE)
    result.warn_if_unfinished()
    if interactive := sys.stdin.isatty():
        terminal.say(f"Loading {result.weights} ...", "dim")
    from orchestrator.chat.session import Session

    session = Session(result, with_base=with_base, max_new_tokens=max_new_tokens)
    if system is None and (system := trained_system_prompt(result, session.model)):
        shown = system[:LONGEST_SHOWN] + " ..." * (len(system) > LONGEST_SHOWN)
        terminal.say(f"System prompt, as in the run's data: {shown}", "dim")
    opening = [turn("system", system)] if system else []
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if interactive:
        _converse(session, opening, terminal)
    else:
        _answer_lines(session, opening)


def _converse(session: "Session", opening: list[dict[str, Any]], terminal: Terminal) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` its editing keys.
    terminal.say(f"{NEW} forgets the conversation, Ctrl-C stops an answer, Ctrl-D leaves.", "dim")
    history = opening
    while True:
        try:
            line = input("> ") if sys.stdout.isatty() else terminal.console.input("> ")
        except EOFError:
            terminal.say("")
            return
        if line.strip() == NEW:
            history = opening
        elif line.strip():
            asked = [*history, turn("user", line)]
            try:
                _check(line)
                history = [*asked, turn("assistant", session.answer(Conversation(asked), showing))]
            except BadRow as problem:
                terminal.error(f"{problem}. {NEW} starts again.")
            except KeyboardInterrupt:
                terminal.say("(Stopped; that turn is forgotten.)", "dim")


def _answer_lines(session: "Session", opening: list[dict[str, Any]]) -> None:
    """Each line is a conversation of its own."""
    lines = iter(lambda: sys.stdin.readline(LONGEST_LINE + 1), "")
    for number, raw in enumerate(lines, 1):
        if not (line := raw.lstrip("\ufeff").rstrip("\r\n")).strip():
            continue
        try:
            _check(raw)
            row = conversation_in(line) or Conversation([turn("user", line)])
            if row.messages[0]["role"] != "system":
                row = replace(row, messages=[*opening, *row.messages])
            session.answer(row, showing)
        except BadRow as problem:
            raise InputError(f"stdin:{number}: {problem}.") from None


def _check(line: str) -> None:
    if len(line) > LONGEST_LINE:
        raise BadRow(f"the line is over {LONGEST_LINE // 2**20} MiB")
    if first_undecodable(line) is not None or "\0" in line:
        raise BadRow("not UTF-8 text")
