"""Turns, in any of their spellings, become OpenAI's messages."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.schemas.flags import (
    DETAIL_KEYS,
    FLAG_KEYS,
    not_an_answer,
    spans_left_out,
    take_flag,
    unused_keys,
)
from orchestrator.data.schemas.tool_calls import CALL_TAG, ID_KEYS, Call, Toolbox, split_calls
from orchestrator.data.schemas.turn_fields import (
    CALL,
    CONTENT_KEYS,
    OTHER_CONTENT_KEYS,
    TEXT_PARTS,
    is_parts,
    role_of,
    speaker_key,
    structure_in,
    turns_in,
)
from orchestrator.data.values import (
    as_text,
    by_plain_name,
    is_blank,
    plain_name,
    quoted,
    take,
    without,
)
from orchestrator.templates.conversation import BadRow, Mask, Message, Span
from orchestrator.templates.reasoning import (
    REASONING,
    check_finished,
    reasoning_once,
    split_thought,
)
from orchestrator.templates.spans import gaps

PLAIN_ROLES = ("system", "user", "assistant", "tool")
REASONING_KEYS = (REASONING, "reasoning", "thinking")
REASONING_DETAIL_KEYS = tuple(f"reasoning_{key}" for key in DETAIL_KEYS)
CALL_PARTS = (CALL, "tool_use", "function_call")
MEDIA_WORDS = ("image", "video", "audio", "file")
MEDIA_NAMES = ("images", "image", "videos", "video", "audios", "audio")
SWIFT_FLAGS = ("loss", "loss_scale")
TEXT_ONLY = "raysft trains on text alone"


@dataclass
class Text:
    """Text that is put together from parts, with the spans of it that get no loss."""

    text: str = ""
    masked: list[Span] = field(default_factory=list)

    def add(self, text: str, flag: bool | None = None) -> None:
        if flag is False and text:
            self.masked.append((len(self.text), len(self.text) + len(text)))
        self.text += text

    def extend(self, other: "Text") -> None:
        self.masked += [(len(self.text) + a, len(self.text) + b) for a, b in other.masked]
        self.text += other.text

    def cut_to(self, part: str) -> None:
        start, self.text = self.text.rfind(part), part
        shifted = [(max(a - start, 0), min(b - start, len(part))) for a, b in self.masked]
        self.masked = [(a, b) for a, b in shifted if a < b]

    @property
    def trained(self) -> str:
        return "".join(self.text[a:b] for a, b in gaps(self.masked, len(self.text)))


@dataclass
class Turn:
    role: str
    content: Text
    reasoning: Text = field(default_factory=Text)
    calls: list[tuple[Call, bool | None]] = field(default_factory=list)
    flag: bool | None = None
    others: dict[str, Any] = field(default_factory=dict)
    """Keys that only a template may know."""
    is_piece: bool = False
    """It has ms-swift's flags, which reads answers in a row as the parts of one."""

    @property
    def answers(self) -> bool:
        return self.role in ("assistant", CALL)

    @property
    def message(self) -> Message:
        role = "assistant" if self.answers else self.role
        message = {**self.others, "role": role, "content": self.content.text}
        if self.reasoning.text:
            message[REASONING] = self.reasoning.text
        if self.calls:
            message["tool_calls"] = [call for call, _ in self.calls]
        return message

    @property
    def mask(self) -> Mask:
        calls = tuple(index for index, (_, flag) in enumerate(self.calls) if flag is False)
        return Mask(tuple(self.content.masked), tuple(self.reasoning.masked), calls)

    @property
    def is_trained(self) -> bool:
        if self.flag is False or not self.mask:
            return self.flag is not False
        left = self.content.trained + self.reasoning.trained
        return bool(left.strip()) or any(flag is not False for _, flag in self.calls)

    def says_the_same(self, other: "Turn") -> bool:
        def gist(turn: Turn) -> tuple[Any, ...]:
            calls = [call["function"] for call, _ in turn.calls]
            return "assistant" if turn.answers else turn.role, turn.content.text.strip(), calls

        return gist(self) == gist(other)

    def goes_on_in(self, later: "Turn") -> bool:
        if not (self.answers and later.answers) or later.role == CALL:
            return self.answers and later.answers
        thought, rest = split_thought(self.content.text)
        only_thinks = bool(thought or self.reasoning.text) and not rest.strip()
        is_split = only_thinks or self.is_piece or later.is_piece
        return is_split and not (self.calls or later.reasoning.text)

    def absorb(self, later: "Turn") -> None:
        """Each keeps its own flag, as a mask."""
        for turn in (self, later):
            if turn.flag is False:
                for text in (turn.content, turn.reasoning):
                    text.masked = gaps([], len(text.text))
                turn.calls = [(call, False) for call, _ in turn.calls]
        self.content.extend(later.content)
        self.reasoning.extend(later.reasoning)
        self.calls, self.flag = self.calls + later.calls, None


def joined(turns: list[Turn]) -> list[Turn]:
    """ms-swift gives each call a turn, where the model writes them all in one."""
    kept: list[Turn] = []
    for turn in turns:
        if kept and kept[-1].goes_on_in(turn):
            kept[-1].absorb(turn)
        else:
            kept.append(turn)
    return kept


def refuse_media(fields: dict[str, Any]) -> None:
    for name in MEDIA_NAMES:
        if name in fields and not is_blank(fields[name]) and fields[name] != "[]":
            raise BadRow(f'has "{name}"; {TEXT_ONLY}')


class TurnReader:
    """Reads one row's turns, and gathers the keys in them that nothing uses."""

    def __init__(self, toolbox: Toolbox, unused: set[str]) -> None:
        self._toolbox, self._unused = toolbox, unused

    def read(self, turns: list[Any], where: str = "") -> list[Turn]:
        found = []
        for number, turn in enumerate(turns, 1):
            try:
                found.append(self._turn(turn))
            except BadRow as problem:
                raise BadRow(f"turn {number}{where}: {problem}") from None
        return found

    def _fields(self, raw: dict[str, Any]) -> dict[str, Any]:
        return without(by_plain_name(raw), self._toolbox.ignored)

    def _turn(self, raw: Any) -> Turn:
        if not isinstance(raw, dict):
            raise BadRow('should be an object with "role" and "content"')
        is_plain = len(raw) == 2 and raw.get("role") in PLAIN_ROLES
        if is_plain and isinstance(text := raw.get("content"), str) and not text.startswith("["):
            return Turn(raw["role"], Text(text))
        rest = self._fields(raw)
        refuse_media(rest)
        speaker = take(rest, "role", "from") or rest.pop(speaker_key(rest), None)
        if (content := take(rest, *CONTENT_KEYS)) is None:
            content = take(rest, *OTHER_CONTENT_KEYS)
        if speaker is None:
            raise BadRow('needs "role" and "content", or "from" and "value"')
        if (role := role_of(speaker)) is None:
            raise BadRow(f"unknown role {str(speaker)[:40]!r}; use system, user, assistant or tool")
        turn = Turn(role, Text(), others=rest, is_piece=not rest.keys().isdisjoint(SWIFT_FLAGS))
        content = _with_listed_flags(_flagged_parts(content) if turn.answers else content, rest)
        turn.flag = take_flag(rest, of_answer=turn.answers)
        written = take(rest, "tool_calls", "function_call", "function_calls")
        turn.calls = self._toolbox.calls_in(written, self._unused)
        if isinstance(reasoning := take(rest, *REASONING_KEYS), bool):
            reasoning = None  # It says whether thinking was on.
        self._add_content(turn, content, has_reasoning=bool(reasoning))
        self._add_reasoning(turn, reasoning)
        if (turn.reasoning.text or turn.calls) and not turn.answers:
            raise BadRow(
                f"only the assistant can reason or call tools, and this is the {role}'s turn"
            )
        for keys, part in ((DETAIL_KEYS, turn.content), (REASONING_DETAIL_KEYS, turn.reasoning)):
            if not is_blank(details := take(rest, *keys)):
                part.masked += spans_left_out(details, len(part.text))
                if not turn.answers and part.trained:
                    raise not_an_answer("train_detail")
        self._drop_copies(turn)
        is_one_call = role == CALL and len(turn.calls) == 1
        if is_one_call and (named := take(rest, *ID_KEYS) or rest.get("id")):
            turn.calls[0][0].setdefault("id", named)
        left = without(rest, ("name", *ID_KEYS) if role == "tool" else ())
        self._unused |= unused_keys(left, of_answer=turn.answers and turn.flag is not False)
        return turn

    def _add_content(self, turn: Turn, content: Any, *, has_reasoning: bool) -> None:
        if turn.role == CALL:
            if isinstance(content, str) and "</think>" not in content:
                check_finished({"content": content})
            turn.content.text, written = split_calls(content)
            if not (calls := self._toolbox.calls_in(written, self._unused)):
                raise BadRow('a tool call needs "name" and "arguments"')
            turn.calls += calls
        elif content is None and (turn.calls or has_reasoning):
            return
        elif turn.role != "tool" and not isinstance(content, str) and turns_in(content):
            raise BadRow('its "content" holds turns; put them in the conversation itself')
        elif _holds_parts(content, turn.role):
            for part in content if isinstance(content, list) else [content]:
                self._add_part(turn, self._fields(part), turn.content)
        elif turn.role == "tool" and isinstance(content, list):
            turn.content.text = json.dumps(content, ensure_ascii=False, default=str)
        else:
            turn.content.text = as_text(content, '"content"')

    def _add_reasoning(self, turn: Turn, reasoning: Any) -> None:
        if not reasoning:
            return
        in_parts, turn.reasoning = turn.reasoning, Text()
        if isinstance(reasoning, list) and _holds_parts(reasoning, turn.role):
            for part in reasoning:
                self._add_part(turn, self._fields(part), turn.reasoning)
        else:
            turn.reasoning.text = as_text(reasoning, "the reasoning")
        if in_parts.text.strip() not in ("", turn.reasoning.text.strip()):
            raise BadRow("has reasoning in a field, and other reasoning in a part; keep one")
        if in_parts.masked:
            turn.reasoning = in_parts

    def _add_part(self, turn: Turn, part: dict[str, Any], texts: Text) -> None:
        kind = plain_name(str(part.pop("type", "text" if "text" in part else "untyped"))[:40])
        flag = take_flag(part, of_answer=turn.answers)
        if kind in TEXT_PARTS:
            texts.add(as_text(take(part, *CONTENT_KEYS), "a text part"), flag)
        elif kind in REASONING_KEYS:
            thought = take(part, *CONTENT_KEYS, *REASONING_KEYS)
            turn.reasoning.add(as_text(thought, "the reasoning"), flag)
        elif kind in CALL_PARTS:
            written = take(part, "value", CALL)
            calls = self._toolbox.calls_in(written or part, self._unused)
            turn.calls += [(call, False if flag is False else own) for call, own in calls]
            part = part if written else {}
        elif any(word in kind for word in MEDIA_WORDS):
            raise BadRow(f"has a part of type {quoted(kind)}; {TEXT_ONLY}")
        else:
            raise BadRow(
                f"has a part of the unknown type {quoted(kind)}; use text, reasoning or tool_call"
            )
        trained = turn.answers and False not in (turn.flag, flag)
        self._unused |= unused_keys(part, of_answer=trained)

    def _drop_copies(self, turn: Turn) -> None:
        """A server's log may keep in the text what it has also parsed into fields."""
        if turn.reasoning.text:
            reasoning, content = reasoning_once(turn.reasoning.text, turn.content.text)
            turn.reasoning.cut_to(reasoning)
            turn.content.cut_to(content)
        if turn.calls and CALL_TAG in turn.content.text:
            with suppress(BadRow):
                text, written = split_calls(turn.content.text)
                if _names(self._toolbox.calls_in(written, set())) == _names(turn.calls):
                    turn.content.cut_to(text)


def _names(calls: list[tuple[Call, bool | None]]) -> list[str]:
    return [call["function"]["name"] for call, _ in calls]


def _flagged_parts(content: Any) -> Any:
    """A column of texts holds parts as JSON. Without a flag, that may be the answer itself."""
    with suppress(BadRow):
        parts = [content] if isinstance(content, dict) else structure_in(content, '"content"')
        if is_parts(parts) and any(part.keys() & {*FLAG_KEYS, "label"} for part in parts):
            return parts
    return content


def _with_listed_flags(content: Any, fields: dict[str, Any]) -> Any:
    """ms-swift gives a list of texts a list of flags."""
    listed = [name for name in fields if name in FLAG_KEYS and isinstance(fields[name], list)]
    if not listed or not isinstance(content, list):
        return content
    parts = [dict(part) if isinstance(part, dict) else {"text": part} for part in content]
    for name in listed:
        if len(flags := fields.pop(name)) != len(parts):
            raise BadRow(f"{quoted(name)} has {len(flags)} flags for {len(parts)} parts")
        for part, flag in zip(parts, flags, strict=True):
            part.setdefault(name, flag)
    return parts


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
