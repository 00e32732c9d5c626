"""Recognises a row's schema: which of its fields is the prompt, which the answer, and so on."""

from typing import Any

from orchestrator.data.layout import FORMATS, PROMPT_NAMES, USUAL_NAMES, Layout
from orchestrator.data.schemas.messages import refuse_media
from orchestrator.data.schemas.preferences import CHOSEN, REJECTED, pair_in, refusal_of_pair
from orchestrator.data.schemas.turn_fields import (
    CONTENT_KEYS,
    listed_turns,
    role_of,
    speaker_key,
    structure_in,
    turns_in,
)
from orchestrator.data.values import by_plain_name, is_blank, quoted
from orchestrator.templates.conversation import BadRow

FORMAT_NAMES = {
    named.get("messages") or (named.get("prompt"), named.get("response")): name
    for name, named in FORMATS.items()
}
SHAPES = {
    "messages": ("messages", "system", "tools"),
    "prompt": ("prompt", "input", "response", "system", "history", "tools"),
    "text": ("text",),
}
SEGMENTS = "segments"
# Beside turns that end in a question, these hold its answer. An "answer" may be a grader's key.
REPLY_NAMES = ("output", "completion", "response")
LABEL_NAMES = ("label", "labels", "summary", *USUAL_NAMES["response"])


def recognise(fields: dict[str, Any], layout: Layout, *, for_test: bool) -> dict[str, str]:
    """For each part of the row, the name of the field that holds it."""
    refuse_media(fields)
    named = _named_for(fields, layout.named, for_test)
    parts = _parts(fields, named, for_test)
    if "text" in parts and _holds_turns(fields, parts["text"]):
        others = {part: name for part, name in named.items() if part != "text"}
        parts = _parts(fields, others | {"messages": parts["text"]}, for_test)
    return _with_reply(fields, parts) if "messages" in parts else parts


def _named_for(fields: dict[str, Any], named: dict[str, str], for_test: bool) -> dict[str, str]:
    """Whoever names the answer's field of a preference pair has chosen to train on it."""
    better, worse = pair_in(fields)
    better, worse = named.get(CHOSEN, better), named.get(REJECTED, worse)
    if (better or worse) and named.keys().isdisjoint(("messages", "response", "text")):
        raise refusal_of_pair(better, worse)
    if named.get("response") == CHOSEN and CHOSEN not in fields and worse:
        # ms-swift keeps the better answer where any row has its answer.
        others = {part: name for part, name in named.items() if part != "response"}
        return others | ({"response": better} if better else {})
    if for_test and fields.keys().isdisjoint(named.values()) and "messages" in fields:
        return {}  # The mapping was made for the training rows.
    return named


def _holds_turns(fields: dict[str, Any], name: str) -> bool:
    return bool(turns_in(structure_in(fields[name], quoted(name))))


def _with_reply(fields: dict[str, Any], parts: dict[str, str]) -> dict[str, str]:
    replies = [name for name in REPLY_NAMES if not is_blank(fields.get(name))]
    if "response" in parts or len(replies) != 1 or replies[0] in parts.values():
        return parts
    listed = listed_turns(fields[parts["messages"]], quoted(parts["messages"]))
    turns = [by_plain_name(turn) if isinstance(turn, dict) else {} for turn in listed]
    # A set may keep its first exchange both as turns and in fields.
    said = [turn.get(key) for turn in turns[:-1] for key in CONTENT_KEYS]
    copied = fields[replies[0]] in said and any(fields.get(n, 0) in said for n in PROMPT_NAMES)
    asks = role_of(turns[-1].get(speaker_key(turns[-1]))) == "user"
    return parts | {"response": replies[0]} if asks and not copied else parts


def _parts(fields: dict[str, Any], named: dict[str, str], for_test: bool) -> dict[str, str]:
    shape, found = _shape(fields, named)
    named = named | found
    parts = {}
    for part in SHAPES[shape]:
        if name := named.get(part) or _usual(part, fields, named):
            parts[part] = name
    answer = named.get("response")
    if shape == "messages" and answer and answer != parts.get("messages"):
        parts["response"] = answer
        if "messages" in found and (name := _usual("prompt", fields, named)):
            parts["prompt"] = name
    if shape == "prompt" and "prompt" not in named and parts.get("prompt") not in fields:
        parts.pop("prompt", None)
        if not is_blank(fields.get(parts.get("input", ""))):
            parts["prompt"] = parts.pop("input")
    needed = [shape]
    if shape == "prompt" and "prompt" not in parts and answer in fields:
        needed = []  # The answer's field may hold the whole conversation.
    elif not for_test and (shape == "prompt" or ("messages" in found and answer)):
        needed.append("response")
    for part in needed:
        if parts.get(part) not in fields:
            raise missing(quoted(parts[part]) if part in parts else f"a {part}", fields)
    return {part: name for part, name in parts.items() if name in fields}


def format_name(parts: dict[str, str]) -> str:
    if "text" in parts:
        return "text"
    if REJECTED in parts:
        return "pairs"
    key = parts.get("messages") or (parts.get("prompt"), parts.get("response"))
    if (name := FORMAT_NAMES.get(key)) and not {"messages", "response"} <= parts.keys():
        return name
    told = ("messages", "prompt", "input", "response", "history")
    return " + ".join(name for part, name in parts.items() if part in told)


def _shape(fields: dict[str, Any], named: dict[str, str]) -> tuple[str, dict[str, str]]:
    """And the field that showed it, if the names alone would not find that."""

    def filled(part: str) -> bool:
        return any(not is_blank(fields.get(name)) for name in USUAL_NAMES[part])

    if asked := [shape for shape in SHAPES if shape in named]:
        asked += ["prompt"] * ("response" in named)
        return next((shape for shape in asked if named.get(shape) in fields), asked[0]), {}
    if "response" in named:
        turns = _usual("messages", fields, named) if filled("messages") else None
        return ("messages", {"messages": turns}) if turns else ("prompt", {})
    if filled("messages"):
        return "messages", {}
    if filled("prompt") or filled("input"):
        return "prompt", {}
    if "text" in fields and fields.keys().isdisjoint(USUAL_NAMES["prompt"]):
        if label := next((name for name in LABEL_NAMES if not is_blank(fields.get(name))), None):
            raise BadRow(
                f'"text" with "{label}" is ambiguous: set data.columns={{prompt: text, response: '
                f"{label}}} to learn the one from the other, or data.format=text for plain text"
            )
        return "text", {}
    for part, shape in (("prompt", "prompt"), ("input", "prompt"), ("messages", "messages")):
        if not fields.keys().isdisjoint(USUAL_NAMES[part]):
            return shape, {}
    if _are_segments(fields.get(SEGMENTS)):
        return "text", {"text": SEGMENTS}
    holders = [n for n in fields if n not in USUAL_NAMES["system"] and _holds_turns(fields, n)]
    if len(holders) == 1:
        return "messages", {"messages": holders[0]}
    raise BadRow(
        'a row needs "messages", "conversations", a prompt with its answer, or "text"; '
        + _advice(fields)
    )


def _are_segments(value: Any) -> bool:
    """Axolotl's text with no template. A transcript's segments have no labels."""
    if isinstance(value, str):
        return value.lstrip().startswith("[") and "label" in value
    return isinstance(value, list) and any(isinstance(v, dict) and "label" in v for v in value)


def _usual(part: str, fields: dict[str, Any], named: dict[str, str]) -> str | None:
    present = [name for name in USUAL_NAMES[part] if name in fields and name not in named.values()]
    if len(present) < 2:
        return present[0] if present else None
    first, *others = [name for name in present if not is_blank(fields[name])] or present
    for other in others:
        if fields[other] != fields[first]:
            raise BadRow(
                f'both "{first}" and "{other}" could be the {part}; '
                f"choose one, as in data.columns.{part}={first}"
            )
    return first


def missing(wanted: str, fields: dict[str, Any]) -> BadRow:
    return BadRow(f"{wanted} is missing or null; {_advice(fields)}")


def _advice(fields: dict[str, Any]) -> str:
    names = ", ".join(name[:40] for name in list(fields)[:8]) or "no fields"
    return f"it has {names}. Name yours in data.columns, as in {{prompt: ..., response: ...}}"
