"""Recognises a row's schema: which of its fields is the prompt, which the answer, and so on."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from orchestrator.config.data_section import Source
from orchestrator.data.messages import TEXT_ONLY
from orchestrator.data.values import BadRow, is_blank, plain_name, quoted

# Each field of `data.columns`, and the names under which it is found unasked.
USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "query", "question", "problem", "user", "human"),
    "input": ("input", "context"),
    "response": ("output", "completion", "response", "answer", "solution", "assistant", "target"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text",),
}
KNOWN_NAMES = frozenset(name for names in USUAL_NAMES.values() for name in names)
FORMATS = {
    "messages": {"messages": "messages"},
    "sharegpt": {"messages": "conversations"},
    "alpaca": {"prompt": "instruction", "response": "output"},
    "prompt_completion": {"prompt": "prompt", "response": "completion"},
    "query_response": {"prompt": "query", "response": "response"},
    "text": {"text": "text"},
}
FORMAT_NAMES = {
    named.get("messages") or (named.get("prompt"), named.get("response")): name
    for name, named in FORMATS.items()
}
SHAPES = {
    "messages": ("messages", "system", "tools"),
    "prompt": ("prompt", "input", "response", "system", "history", "tools"),
    "text": ("text",),
}
PREFERENCE_NAMES = ("rejected", "rejected_response", "rejected_messages", "chosen", "kto_tag")
MEDIA_NAMES = ("images", "image", "videos", "video", "audios", "audio")
MOST_OUTLINED = 100
LABEL_NAMES = ("label", "labels", "summary", *USUAL_NAMES["response"])


@dataclass(frozen=True)
class Layout:
    """What the config says about a source's rows."""

    format: str = "auto"
    columns: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source) -> "Layout":
        columns = source.columns.model_dump(exclude_none=True) if source.columns else {}
        return cls(source.format or "auto", {k: plain_name(name) for k, name in columns.items()})

    @property
    def named(self) -> dict[str, str]:
        return FORMATS.get(self.format, {}) | self.columns


AUTO = Layout()


def recognise(fields: dict[str, Any], layout: Layout, *, for_test: bool) -> dict[str, str]:
    """For each part of the row, the name of the field that holds it."""
    if "label" not in fields and len(fields) <= MOST_OUTLINED:
        # Most rows are decided by their names and blanks alone, and those repeat down the file.
        outline = tuple([(name, is_blank(value)) for name, value in fields.items()])
        if parts := _by_outline(outline, tuple(layout.named.items()), for_test):
            return parts
    return _by_values(fields, layout.named, for_test)


@lru_cache(maxsize=256)
def _by_outline(
    outline: tuple[tuple[str, bool], ...], named: tuple[tuple[str, str], ...], for_test: bool
) -> dict[str, str] | None:
    try:
        stand_in = {name: "" if blank else name or "?" for name, blank in outline}
        return _by_values(stand_in, dict(named), for_test)
    except BadRow:
        return None


def _by_values(fields: dict[str, Any], named: dict[str, str], for_test: bool) -> dict[str, str]:
    if for_test and fields.keys().isdisjoint(named.values()) and "messages" in fields:
        named = {}  # The mapping was made for the training rows.
    _refuse_other_tasks(fields, chosen=bool(named.keys() & {"messages", "response", "text"}))
    shape = _shape(fields, named)
    parts = {}
    for part in SHAPES[shape]:
        if name := named.get(part) or _usual(part, fields, named):
            parts[part] = name
    if shape == "messages" and "response" in named:
        parts["response"] = named["response"]
    if shape == "prompt" and "prompt" not in named and parts.get("prompt") not in fields:
        parts.pop("prompt", None)
        if not is_blank(fields.get(parts.get("input", ""))):
            parts["prompt"] = parts.pop("input")
    for part in (shape, "response") if shape == "prompt" and not for_test else (shape,):
        if parts.get(part) not in fields:
            wanted = quoted(parts[part]) if part in parts else f"a {part}"
            raise BadRow(f"{wanted} is missing or null; {_advice(fields)}")
    return {part: name for part, name in parts.items() if name in fields}


def format_name(parts: dict[str, str]) -> str:
    if "text" in parts:
        return "text"
    if name := FORMAT_NAMES.get(parts.get("messages") or (parts["prompt"], parts.get("response"))):
        return name
    return " + ".join(name for part, name in parts.items() if part not in ("system", "tools"))


def _shape(fields: dict[str, Any], named: dict[str, str]) -> str:
    def filled(part: str) -> bool:
        return any(not is_blank(fields.get(name)) for name in USUAL_NAMES[part])

    asked = [
        shape for shape in SHAPES if shape in named or (shape == "prompt" and "response" in named)
    ]
    if asked:
        return next((shape for shape in asked if named.get(shape) in fields), asked[0])
    if filled("messages"):
        return "messages"
    if filled("prompt") or filled("input"):
        return "prompt"
    if "text" in fields and fields.keys().isdisjoint(USUAL_NAMES["prompt"]):
        if label := next((name for name in LABEL_NAMES if not is_blank(fields.get(name))), None):
            raise BadRow(
                f'"text" with "{label}" is ambiguous: set data.columns={{prompt: text, response: '
                f"{label}}} to learn the one from the other, or data.format=text for plain text"
            )
        return "text"
    for part, shape in (("prompt", "prompt"), ("input", "prompt"), ("messages", "messages")):
        if not fields.keys().isdisjoint(USUAL_NAMES[part]):
            return shape
    raise BadRow(
        'a row needs "messages", "conversations", a prompt with its answer, or "text"; '
        + _advice(fields)
    )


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


def _refuse_other_tasks(fields: dict[str, Any], *, chosen: bool) -> None:
    """Whoever names the answer's field has `chosen` to train on it."""
    for name in MEDIA_NAMES:
        if name in fields and not is_blank(fields[name]) and fields[name] != "[]":
            raise BadRow(f'has "{name}"; {TEXT_ONLY}')
    if chosen:
        return
    mark = next((name for name in PREFERENCE_NAMES if not is_blank(fields.get(name))), None)
    if "label" in fields and "text" not in fields and str(fields["label"]).lower() == "false":
        mark = "label"
    if mark:
        remedy = (
            "set data.columns.response=chosen to train on the better answers"
            if "chosen" in fields
            else "keep the good answers alone, or name data.format to train on every row"
        )
        raise BadRow(
            f'"{mark}" marks preference data, and raysft does supervised training; {remedy}'
        )


def _advice(fields: dict[str, Any]) -> str:
    names = ", ".join(name[:40] for name in list(fields)[:8]) or "no fields"
    return f"it has {names}. Name yours in data.columns, as in {{prompt: ..., response: ...}}"
