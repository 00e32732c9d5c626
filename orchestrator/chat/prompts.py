"""Turns what the user types or pipes into the prompts that training built."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from orchestrator.data.conversations import Conversation, conversation_of
from orchestrator.data.reading import BadRow
from orchestrator.data.template import ChatTemplate
from orchestrator.run.folder import RunFolder
from orchestrator.run.names import PREDICTIONS_FILE
from trainers.tokens import TokenFile

SYSTEM_MARK, USER_MARK = "RAYSFTSYSTEM", "RAYSFTUSER"
ROWS_COMPARED = 200


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def tokens_of(conversation: Conversation, template: ChatTemplate) -> list[int]:
    tokens: list[int] = template.test_sequence(conversation).prompt().tolist()
    return tokens


def conversation_in(line: str) -> Conversation | None:
    """If the line is a row of a test file. Any other JSON is something to ask about."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_row = isinstance(row, dict) and "messages" in row
    return conversation_of(row, for_test=True) if is_row else None


def trained_system_prompt(folder: RunFolder, template: ChatTemplate) -> str | None:
    """The one that the training rows share, or else the test's. Without it, a model is another."""

    def prompt(*turns: dict[str, Any]) -> str:
        return template.decode(tokens_of(Conversation([*turns, turn("user", USER_MARK)]), template))

    try:
        before, _, rest = prompt(turn("system", SYSTEM_MARK)).partition(SYSTEM_MARK)
    except BadRow:  # The template has no system turn.
        return None
    after = rest.partition(USER_MARK)[0]
    found = set(_in_training(folder, template, before, after))
    if found <= {None}:
        found = set(_in_test(folder))
    if len(found) != 1 or (system := found.pop()) is None:
        return None
    is_default = prompt(turn("system", system)) == prompt()
    return None if is_default else system


def _in_training(
    folder: RunFolder, template: ChatTemplate, before: str, after: str
) -> Iterator[str | None]:
    # Some templates join the system prompt to the user's turn with no mark between them.
    if not after.strip() or not folder.tokens("train").exists():
        return
    file = TokenFile(folder.tokens("train"))
    for index in range(0, len(file.lengths), max(1, len(file.lengths) // ROWS_COMPARED)):
        text = template.decode(file.sequence(index).prompt())
        system, ended, _ = text.removeprefix(before).partition(after)
        yield system if ended and text.startswith(before) else None


def _in_test(folder: RunFolder) -> Iterator[str | None]:
    if not (path := folder.path / PREDICTIONS_FILE).exists():
        return
    with path.open(encoding="utf-8") as file:
        for line in islice(file, ROWS_COMPARED):
            first = json.loads(line)["prompt"][0]
            yield first["content"] if first["role"] == "system" else None
