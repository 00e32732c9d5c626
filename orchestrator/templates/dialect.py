"""Finds by trial what a chat template can carry and how it wants it spelled, and spells rows so."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.templates.conversation import BadRow, Message
from orchestrator.templates.fallback import with_fallbacks
from orchestrator.templates.reasoning import (
    REASONING,
    THINK,
    THINK_END,
    reasoning_in,
    split_thought,
)
from orchestrator.templates.renderer import (
    ANSWER,
    ANSWERED,
    ASKED,
    INSTRUCTED,
    SYSTEM,
    THOUGHT,
    Renderer,
)

REASONING_FIELDS = (REASONING, "thinking", "reasoning")
OPEN_THINKING = re.compile(r"<think>\s*\Z")
# Mistral's templates take no other.
CALL_ID = re.compile(r"[A-Za-z0-9]{9}")

FUNCTION, RESULT = "raysft_function", "RAYSFTRESULT"
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": FUNCTION, "description": "Any.", "parameters": PARAMETERS},
    }
]
RETURNED: Message = {"role": "tool", "content": RESULT}


def calling(*names: str, content: str = "") -> Message:
    calls = [
        {"type": "function", "function": {"name": name, "arguments": {"key": ANSWER}}}
        for name in names
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


@dataclass(frozen=True)
class Dialect:
    lacks: frozenset[str] = frozenset()
    """Keys of `FALLBACKS`."""
    reasoning_field: str | None = None
    hides_reasoning: bool = False
    """The model thinks in <think> tags, but the template has no field for that, or cuts it out."""
    string_arguments: bool = False
    call_ids: bool = False

    def lacking(self, messages: list[Message], tools: list[Any] | None) -> frozenset[str]:
        """What these turns hold that the template has no place for."""
        held = {"tools"} if tools else set()
        for message in messages:
            if message["role"] != "assistant":
                held.add("results" if message["role"] == "tool" else message["role"])
            if message.get("tool_calls"):
                held.add("calls")
            if message.get(REASONING):
                held.add("reasoning")
        return self.lacks & held

    def spelled(self, messages: list[Message]) -> list[Message]:
        turns = [self._spelled(message, number) for number, message in enumerate(messages, 1)]
        return with_call_ids(turns) if self.call_ids else turns

    def _spelled(self, message: Message, number: int) -> Message:
        if message["role"] != "assistant":
            return message
        turn = {key: value for key, value in message.items() if value or key == "content"}
        if self.reasoning_field:
            if REASONING not in turn and turn["content"].lstrip().startswith(THINK):
                thought, turn["content"] = split_thought(turn["content"])
                turn[REASONING] = reasoning_in(thought)
            if reasoning := turn.pop(REASONING, None):
                turn[self.reasoning_field] = reasoning
        if "tool_calls" in turn:
            turn["tool_calls"] = [self._call(call, number) for call in turn["tool_calls"]]
        return turn

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        """Always by way of an object, so that both spellings give the same tokens."""
        function = call["function"]
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise BadRow(f"the arguments of the tool call in turn {number} are no JSON object")
        if self.string_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**function, "arguments": arguments}}


def dialect_of(own: Renderer) -> Dialect:
    dialect = _call_dialect(own)
    lacks = set(dialect.lacks)
    if SYSTEM not in own.attempt([INSTRUCTED, ASKED]):
        lacks.add("system")
    if FUNCTION not in own.attempt([ASKED], TOOLS):
        lacks.add("tools")
    mended = replace(own, text=with_fallbacks(own.text, lacks))
    if RESULT not in mended.attempt(dialect.spelled([ASKED, calling(FUNCTION), RETURNED]), TOOLS):
        lacks.add("results")

    answers = [ANSWERED, *dialect.spelled([calling(FUNCTION)])]
    for field in REASONING_FIELDS:
        if any(THOUGHT in own.attempt([ASKED, {**turn, field: THOUGHT}]) for turn in answers):
            return replace(dialect, lacks=frozenset(lacks), reasoning_field=field)
    inline = {"role": "assistant", "content": f"{THINK}{THOUGHT}{THINK_END}{ANSWER}"}
    if THOUGHT not in own.attempt([ASKED, inline]) or OPEN_THINKING.search(own.attempt([ASKED])):
        return replace(dialect, lacks=frozenset(lacks), hides_reasoning=True)
    return replace(dialect, lacks=frozenset({*lacks, "reasoning"}))


def _call_dialect(own: Renderer) -> Dialect:
    for call_ids in (False, True):
        for string_arguments in (False, True):
            dialect = Dialect(string_arguments=string_arguments, call_ids=call_ids)
            text = own.attempt(dialect.spelled([ASKED, calling(FUNCTION)]))
            # A template that expects a string prints an object as Python would.
            if FUNCTION in text and ANSWER in text and "{'key'" not in text:
                return dialect
    return Dialect(frozenset({"calls"}))


def with_call_ids(messages: list[Message]) -> list[Message]:
    """A result that names no call answers the first call that is still open."""

    def valid(given: Any) -> str:
        name = str(given)
        return name if CALL_ID.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()[:9]

    turns, waiting = [], []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [valid(call.get("id") or (index, n)) for n, call in enumerate(calls)]
            named = [{**call, "id": name} for call, name in zip(calls, waiting, strict=True)]
            turns.append({**message, "tool_calls": named})
        elif message["role"] == "tool":
            given = message.get("tool_call_id") or (waiting[0] if waiting else index)
            turns.append({**message, "tool_call_id": valid(given)})
            waiting = [name for name in waiting if name != valid(given)]
        else:
            turns.append(message)
    return turns
