"""Reads the tool calls in what a model wrote. Their syntax is found by having the template write some."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow, Conversation, Message
from orchestrator.templates.dialect import with_call_ids
from orchestrator.templates.renderer import ASKED
from orchestrator.templates.replies import as_label, final_text, json_objects
from orchestrator.templates.spans import shared_length

NAMES, KEYS, TEXTS = ("raysftone", "raysfttwo"), ("keyone", "otherkey"), ("RAYSFTA", "BRAYSFT")
NUMBERS = (40404, 51515)
ARGUMENT_KEYS = ("arguments", "parameters", "args")
NAME = r"[\w.-]+"


class Call(NamedTuple):
    name: str
    arguments: tuple[tuple[str, str], ...] | None
    """Sorted by key, each value as JSON. None if they cannot be read."""


@dataclass(frozen=True)
class CallSyntax:
    """The default reads only JSON objects with a name and arguments, which any syntax also takes."""

    first: str = ""
    later: str = ""
    """What stands right before the first call's name, and before a later one's."""
    key: str = ""
    """Unless the arguments are a JSON object, the pattern of a key and what follows it."""
    endings: tuple[str, ...] = ()
    """What may follow a value, the longest first."""
    closing: str = ""
    """What follows the last value of a call."""

    @classmethod
    def of(cls, template: ChatTemplate) -> "CallSyntax":
        texts, numbers = (_written(template, values, NAMES[:1]) for values in (TEXTS, NUMBERS))
        if not all(word in texts for word in (NAMES[0], *KEYS)) or cls().calls_in(texts):
            return cls()
        first = texts.partition(NAMES[0])[0]
        onward = _between(_written(template, TEXTS, NAMES), TEXTS[1], NAMES[1])
        if (common := _common_end(first, onward)).strip():
            first, onward = common, onward.removesuffix(common)
        if any(KEYS[0] in found for found in json_objects(texts)):
            return cls(first, first)
        gaps = [_between(texts, TEXTS[0], KEYS[1]), _between(numbers, str(NUMBERS[0]), KEYS[1])]
        lead = _common_end(_between(texts, NAMES[0], KEYS[0]), *gaps)
        middles = {_between(texts, KEYS[1], TEXTS[1]), _between(numbers, KEYS[1], str(NUMBERS[1]))}
        middle = "|".join(map(re.escape, sorted(middles, key=len, reverse=True)))
        quote = gaps[0].removesuffix(gaps[1]) if gaps[0].endswith(gaps[1]) else ""
        endings = sorted({gap.removesuffix(lead) for gap in gaps} | {quote}, key=len, reverse=True)
        closing, later = texts.partition(TEXTS[1])[2], first
        if onward and common.strip():
            closing = _common_start(closing, onward)
        elif onward:  # As in a list of Python's calls.
            later = onward.removeprefix(quote)
        key = rf"{re.escape(lead)}({NAME})(?:{middle})"
        return cls(first, later, key, tuple(endings), closing.removeprefix(quote))

    def calls_in(self, answer: str) -> list[Call]:
        text = final_text(answer)
        if self.first and self.first in text:
            calls = self.later + text.partition(self.first)[2]
            pieces = re.split(rf"{re.escape(self.later)}({NAME})", calls)[1:]
            named = zip(pieces[::2], pieces[1::2], strict=True)
            return [Call(name, self._arguments(rest)) for name, rest in named]
        return [call for found in json_objects(text) for call in _calls_of(found)]

    def _arguments(self, text: str) -> tuple[tuple[str, str], ...] | None:
        if not self.key:
            return _sorted(next(json_objects(text), None))
        body = text[: text.rfind(self.closing)] if self.closing in text else text
        pieces = re.split(self.key, body)[1:]
        return tuple(sorted(zip(pieces[::2], map(self._value, pieces[1::2]), strict=True)))

    def _value(self, text: str) -> str:
        text = next((text.removesuffix(end) for end in self.endings if text.endswith(end)), text)
        with suppress(ValueError, RecursionError):
            return as_label(json.loads(text))
        return as_label(text)


def answer_text(template: ChatTemplate, conversation: Conversation) -> str:
    """Its last turn as the model would write it, without the token that ends it."""
    sequence = template.test_sequence(conversation)
    return template.decode(sequence.input_ids[sequence.labelled][:-1])


def in_api_form(messages: list[Message]) -> list[Message]:
    """As OpenAI's API takes them: each call has an id, and its arguments are text."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        given = call["function"].get("arguments") or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return call | {"type": "function", "function": call["function"] | {"arguments": arguments}}

    return [
        turn | {"tool_calls": list(map(as_text, calls))}
        if (calls := turn.get("tool_calls"))
        else turn
        for turn in with_call_ids(messages)
    ]


def _calls_of(found: dict[str, Any]) -> Iterator[Call]:
    inner = found["function"] if isinstance(found.get("function"), dict) else found
    name = inner.get("name", inner.get("tool_name"))
    if isinstance(name, str) and (key := next((k for k in ARGUMENT_KEYS if k in inner), None)):
        arguments = inner[key]
        if isinstance(arguments, str):
            arguments = next(json_objects(arguments), None)
        yield Call(name, _sorted(arguments))


def _sorted(arguments: Any) -> tuple[tuple[str, str], ...] | None:
    if not isinstance(arguments, dict):
        return None
    return tuple(sorted((key, as_label(value)) for key, value in arguments.items()))


def _written(template: ChatTemplate, values: tuple[Any, ...], names: tuple[str, ...]) -> str:
    arguments = dict(zip(KEYS, values, strict=True))
    calls = [{"type": "function", "function": {"name": n, "arguments": arguments}} for n in names]
    turn: Message = {"role": "assistant", "content": "", "tool_calls": calls}
    try:
        return final_text(answer_text(template, Conversation([ASKED, turn])))
    except BadRow:  # Some templates take one call in a turn.
        return ""


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]


def _common_end(*texts: str) -> str:
    return reduce(_common_start, (text[::-1] for text in texts))[::-1]


def _common_start(one: str, other: str) -> str:
    return one[: shared_length(one, other)]
