"""Turns, in any of their spellings, become OpenAI's messages."""

import json
from typing import Any

from orchestrator.data.values import (
    BadRow,
    as_text,
    by_plain_name,
    is_blank,
    plain_name,
    quoted,
    unpacked,
)

Message = dict[str, Any]

CALL = "tool_call"
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(
        ("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"
    ),
    **dict.fromkeys((CALL, "function_call"), CALL),
}
PLAIN_ROLES = ("system", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "train")
WEIGHTS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
TEXT_PARTS = ("text", "input_text", "output_text")
CALL_PARTS = (CALL, "tool_use", "function_call")
MEDIA_WORDS = ("image", "video", "audio", "file")
TEXT_ONLY = "raysft trains on text alone"


def messages_of(turns: list[Any]) -> tuple[list[Message], set[int]]:
    """And the indices of those that the row marks as not to be trained."""
    messages: list[Message] = []
    untrained = set()
    for number, turn in enumerate(turns, 1):
        try:
            message, trained = _message(turn)
        except BadRow as problem:
            raise BadRow(f"turn {number}: {problem}") from None
        if message["role"] != CALL:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant":
            # ms-swift gives each call a turn, where the model writes them all in one.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            messages[-1]["content"] += message["content"]
        else:
            messages.append(message | {"role": "assistant"})
        if not trained and messages[-1]["role"] == "assistant":
            untrained.add(len(messages) - 1)
    return messages, untrained


def _message(turn: Any) -> tuple[Message, bool]:
    if not isinstance(turn, dict):
        raise BadRow('should be an object with "role" and "content"')
    if len(turn) == 2 and turn.get("role") in PLAIN_ROLES and isinstance(turn.get("content"), str):
        return dict(turn), True
    rest = by_plain_name(turn)
    speaker, content = _take(rest, "role", "from"), _take(rest, "content", "value", "text")
    if speaker is None:
        raise BadRow('needs "role" and "content", or "from" and "value"')
    if (role := ROLES.get(plain_name(str(speaker)[:40]))) is None:
        raise BadRow(f"unknown role {str(speaker)[:40]!r}; use system, user, assistant or tool")
    trained = _is_trained(_take(rest, *WEIGHT_KEYS))
    reasoning = as_text(_take(rest, *REASONING_KEYS) or "", "the reasoning")
    calls = _calls(_take(rest, "tool_calls", "function_call"))
    if role == CALL:
        content, written = _written_calls(content)
        calls += written
    elif content is None and (calls or reasoning):
        content = ""
    elif _holds_parts(content, role):
        content, thought, listed = _joined_parts(content)
        reasoning, calls = reasoning or thought, calls + listed
    elif role == "tool" and isinstance(content, list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = {**rest, "role": role, "content": as_text(content, '"content"')}
    if (reasoning or calls) and role not in ("assistant", CALL):
        raise BadRow(f"only the assistant can reason or call tools, and this is the {role}'s turn")
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message, trained


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes the spellings of one field, and gives its value."""
    found = [(name, fields.pop(name)) for name in names if name in fields]
    filled = [pair for pair in found if not is_blank(pair[1])] or found[:1]
    for name, value in filled[1:]:
        if value != filled[0][1]:
            raise BadRow(f'has both "{filled[0][0]}" and "{name}", which differ; keep one')
    return filled[0][1] if filled else None


def _is_trained(weight: Any) -> bool:
    if is_blank(weight):
        return True
    if (trained := WEIGHTS.get(str(weight).strip().lower())) is None:
        raise BadRow(f"a turn's weight can be 0 or 1, not {str(weight)[:40]}")
    return trained


def _holds_parts(content: Any, role: str) -> bool:
    """A JSON answer or a tool's result may have a "type" of its own."""
    parts = content if isinstance(content, list) else [content]
    if isinstance(content, list) and role != "tool":
        return all(isinstance(part, dict) for part in parts)
    return bool(parts) and all(
        isinstance(part, dict)
        and (
            (part.get("type") in TEXT_PARTS and ("text" in part or "value" in part))
            or part.get("type") in ("image_url", "input_image", "input_audio")
        )
        for part in parts
    )


def _joined_parts(content: Any) -> tuple[str, str, list[Message]]:
    """The text, the reasoning and the tool calls."""
    texts, thoughts, calls = [], [], []
    for raw in content if isinstance(content, list) else [content]:
        part = by_plain_name(raw)
        kind = plain_name(str(part.pop("type", "text" if "text" in part else "untyped"))[:40])
        if kind in TEXT_PARTS:
            texts.append(as_text(_take(part, "text", "value", "content"), "a text part"))
        elif kind in REASONING_KEYS:
            thoughts.append(as_text(_take(part, "text", "value", *REASONING_KEYS), "the reasoning"))
        elif kind in CALL_PARTS:
            calls += _calls(_take(part, "value", CALL) or part)
        elif any(word in kind for word in MEDIA_WORDS):
            raise BadRow(f"has a part of type {quoted(kind)}; {TEXT_ONLY}")
        else:
            raise BadRow(
                f"has a part of the unknown type {quoted(kind)}; use text, reasoning or tool_call"
            )
    return "".join(texts), "".join(thoughts), calls


def _written_calls(content: Any) -> tuple[str, list[Message]]:
    """ShareGPT's `function_call` turn: JSON, perhaps after a think block."""
    thinking = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, end, after = content.partition("</think>")
        content = after.lstrip()
        thinking = thought + end + after.removesuffix(content)
    if not (calls := _calls(content)):
        raise BadRow('a tool call needs "name" and "arguments"')
    return thinking, calls


def _calls(value: Any) -> list[Message]:
    calls = []
    for call in _objects(value, "a tool call"):
        function = by_plain_name(_function_of(call, "a tool call"))
        arguments = _take(function, "arguments", "parameters", "input", "args")
        if not isinstance(arguments, str | dict | None):
            raise BadRow('a tool call\'s "arguments" should be an object, or one written as text')
        calls.append(
            {
                **({"id": call["id"]} if call.get("id") is not None else {}),
                "type": "function",
                "function": {
                    "name": function["name"],
                    "arguments": {} if is_blank(arguments) else arguments,
                },
            }
        )
    return calls


def tools_of(value: Any) -> list[Any] | None:
    return [
        tool if "function" in tool and tool.get("type") else {"type": "function", "function": inner}
        for tool in _objects(value, '"tools"')
        if (inner := _function_of(tool, "each tool"))
    ] or None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = None if is_blank(value) else unpacked(value, what)
    listed = [] if value is None else value if isinstance(value, list) else [value]
    objects = [unpacked(item, what) for item in listed]
    if not all(isinstance(item, dict) for item in objects):
        raise BadRow(f"{what} should be an object, or a list of objects")
    return objects


def _function_of(item: dict[str, Any], what: str) -> dict[str, Any]:
    function = item["function"] if isinstance(item.get("function"), dict) else item
    if not isinstance(function.get("name"), str):
        raise BadRow(f'{what} needs a "name"')
    return function
