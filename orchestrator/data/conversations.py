"""Checks that a record is a conversation."""

from dataclasses import dataclass
from typing import Any

from orchestrator.data.reading import BadRow

ROLES = ("system", "user", "assistant", "tool")
Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    gold: dict[str, Any] | None = None

    @property
    def answer(self) -> Message | None:
        """The last turn, if it is the assistant's."""
        return self.messages[-1] if self.messages[-1]["role"] == "assistant" else None

    @property
    def prompt(self) -> list[Message]:
        return self.messages[:-1] if self.answer else self.messages


def conversation_of(record: Any, *, for_test: bool) -> Conversation:
    if isinstance(record, BadRow):
        raise record
    if not isinstance(record, dict) or "messages" not in record:
        found = (
            f"it has {', '.join(list(record)[:6]) or 'no keys'}"
            if isinstance(record, dict)
            else "it is no object"
        )
        raise BadRow(f'a row needs "messages", a list of {{"role", "content"}}; {found}')
    turns = record["messages"]
    if not isinstance(turns, list) or not turns:
        raise BadRow('"messages" should be a list with at least one turn')
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if messages[0]["role"] == "assistant":
        raise BadRow(
            "the first turn is the assistant's, so it answers nothing; put a prompt before it"
        )
    if not for_test and all(message["role"] != "assistant" for message in messages):
        raise BadRow("has no assistant turn, so there is nothing to learn")
    tools, gold = record.get("tools") or None, record.get("gold") if for_test else None
    if not isinstance(tools, list | None):
        raise BadRow('"tools" should be a list')
    if not isinstance(gold, dict | None):
        raise BadRow('"gold" should be an object of the expected fields')
    return Conversation(messages, tools, gold)


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict) or "role" not in turn:
        raise BadRow(f'turn {number} should be an object with "role" and "content"')
    if (role := str(turn["role"]).strip().lower()) not in ROLES:
        raise BadRow(
            f"turn {number} has the unknown role {str(turn['role'])[:40]!r}; use {', '.join(ROLES)}"
        )
    content = turn.get("content")
    if content is None and turn.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadRow(f'turn {number} needs "content" as text')
    return {
        **{key: value for key, value in turn.items() if value is not None},
        "role": role,
        "content": content,
    }
