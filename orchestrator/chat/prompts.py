"""Turns what the user types or pipes into the prompts that training built."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.names import PREDICTIONS_FILE
from orchestrator.runs.result import Result
from orchestrator.runs.tokens import is_whole, whole_tokens
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow, Conversation
from trainers.batching.tokens import TokenFile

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


def trained_system_prompt(result: Result, model: Model) -> str | None:
    """The one that the training rows share, or else the test's. Without it, a model is another."""
    template = model.template

    def prompt(*turns: dict[str, Any]) -> str:
        return template.decode(tokens_of(Conversation([*turns, turn("user", USER_MARK)]), template))

    try:
        before, _, rest = prompt(turn("system", SYSTEM_MARK)).partition(SYSTEM_MARK)
    except BadRow:  # The template has no system turn.
        return None
    after = rest.partition(USER_MARK)[0]
    tokens = _training_tokens(result, model)
    found = set(_in_training(tokens, template, before, after))
    if found <= {None}:
        found = set(_in_test(result.folder))
    if tokens is None and not found:
        events.warn(
            "The run's training tokens are not here, so no system prompt is known. "
            "If it was trained with one, give it with --system."
        )
    if len(found) != 1 or (system := found.pop()) is None:
        return None
    is_default = prompt(turn("system", system)) == prompt()
    return None if is_default else system


def _training_tokens(result: Result, model: Model) -> Path | None:
    if is_whole(own := result.folder.tokens("train"), "train", result.record):
        return own
    try:
        return whole_tokens(result.folder, result.record, result.config, model).train
    except InputError:
        return None


def _in_training(
    tokens: Path | None, template: ChatTemplate, before: str, after: str
) -> Iterator[str | None]:
    # Some templates join the system prompt to the user's turn with no mark between them.
    if not after.strip() or tokens is None:
        return
    file = TokenFile(tokens)
    for index in range(0, len(file.lengths), max(1, len(file.lengths) // ROWS_COMPARED)):
        text = template.decode(file.sequence(index).prompt())
        system, ended, _ = text.removeprefix(before).partition(after)
        yield system if ended and text.startswith(before) else None


def _in_test(folder: RunFolder) -> Iterator[str | None]:
    if not (path := folder.path / PREDICTIONS_FILE).exists():
        return
    with path.open(encoding="utf-8") as file, suppress(ValueError, LookupError, TypeError):
        for line in islice(file, ROWS_COMPARED):
            first = json.loads(line)["prompt"][0]
            yield first["content"] if first["role"] == "system" else None
