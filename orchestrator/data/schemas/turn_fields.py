"""Finds the turns that a field holds in place of text, however they are stored."""

import re
from typing import Any

from orchestrator.data.layout import CONVERSATION_NAMES, PROMPT_NAMES, RESPONSE_NAMES, is_pair
from orchestrator.data.schemas.flags import FLAG_KEYS
from orchestrator.data.values import by_plain_name, is_blank, plain_name, take, unpacked
from orchestrator.templates.conversation import BadRow

CALL = "tool_call"
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(
        ("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"
    ),
    **dict.fromkeys((CALL, "function_call"), CALL),
}
ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
CONTENT_KEYS = ("content", "value", "text")
# These hold the text only in a turn that has none of those.
OTHER_CONTENT_KEYS = ("message", "utterance", "parts")
# With a role, any of these makes an object a turn, even one that cannot be read.
BODY_KEYS = (*CONTENT_KEYS, *OTHER_CONTENT_KEYS, "tool_calls", "function_call", "reasoning_content")
RARER_KEYS = ("author", "sender", "type", "message", "utterance")
TEXT_PARTS = ("text", "input_text", "output_text")
OTHER_PARTS = re.compile("reasoning|thinking|tool_|function_call|image|video|audio|file")
PAIRED_ANSWERS = (*RESPONSE_NAMES, "gpt", "bot")

OPENS_OBJECT = re.compile(r"\s*(?:\"?\[\s*)*(?:\"\s*)?[{\[]\s*\\?[\"']")
NAMES_A_SPEAKER = re.compile(
    rf"[\"'](?:{'|'.join(ROLE_KEYS)})\\?[\"']\s*:\s*\\?[\"'](?:{'|'.join(ROLES)})\\?[\"']",
    re.IGNORECASE,
)
MAY_HOLD_TURNS = re.compile(
    rf"[\"'](?:{'|'.join((*ROLE_KEYS, *ROLES))}|type|text)\\?[\"']", re.IGNORECASE
)
SPEAKER_LINE = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|User|Assistant): ?")


def role_of(speaker: Any) -> str | None:
    return ROLES.get(plain_name(str(speaker)[:40]))


def speaker_key(fields: dict[str, Any]) -> str:
    """The key of a turn that holds its role. The later ones may hold a person's name."""
    present = [key for key in ROLE_KEYS if not is_blank(fields.get(key))]
    # LangChain's turns have a type, as the entities in an answer may.
    typed = fields.get("type") in ("human", "ai", "system", "tool") and "content" in fields
    return present[0] if present else "type" if typed else "role"


def structure_in(value: Any, what: str) -> Any:
    """Turns or parts that were stored as text, unpacked. Any other value, as it is."""
    if not (isinstance(value, str) and OPENS_OBJECT.match(value) and MAY_HOLD_TURNS.search(value)):
        return value
    try:
        inner = unpacked(unpacked(value, what), what)  # Some exports encode it twice.
    except BadRow as problem:
        # Text may open with some turns, and go on to ask about them.
        goes_on = re.search(r"[\]}]\s+\w[^\]}\"]*\Z", value[-2000:])
        if NAMES_A_SPEAKER.search(value) and value.lstrip().startswith("[") and not goes_on:
            raise BadRow(f"{problem}, and seems to hold turns; it may have been cut") from None
        return value
    return inner if turns_in(inner) or is_parts(inner) else value


def is_parts(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        return False
    kinds = [str(part.get("type", "text" if "text" in part else "")) for part in value]
    return all(kind in TEXT_PARTS or OTHER_PARTS.search(kind) for kind in kinds) and any(
        (part.get("type") in TEXT_PARTS and not part.keys().isdisjoint(CONTENT_KEYS))
        or ("text" in part and any(isinstance(part.get(key), bool) for key in FLAG_KEYS))
        for part in value
    )


def envelope_of(value: Any) -> dict[str, Any]:
    """The fields of an object that has turns in one of them, as OpenAI's `input` has."""
    if not isinstance(value, dict):
        return {}
    fields = {plain_name(str(key)): inner for key, inner in value.items() if inner is not None}
    choices = fields.get("choices")
    first = choices[0] if isinstance(choices, list) and choices else None
    if isinstance(first, dict) and _is_turn(first.get("message")):
        if len(fields.pop("choices")) > 1:
            raise BadRow('has several "choices"; keep the one that is to be trained')
        fields |= by_plain_name(first)
    for name in (*CONVERSATION_NAMES, "message", "contents", "turns", "input", "output"):
        if turns := turns_in(structure_in(fields.get(name), f'"{name}"')):
            del fields[name]
            return fields | {"messages": turns}
    return {}


def turns_in(value: Any) -> list[Any] | None:
    """None for what is no turns, such as an answer in JSON that has a "role" of its own."""
    if isinstance(value, dict):
        # By itself, an object in one of the rarer spellings is more likely an answer in JSON.
        usual = {key: inner for key, inner in value.items() if str(key).lower() not in RARER_KEYS}
        return [value] if _is_turn(usual) else envelope_of(value).get("messages")
    if not isinstance(value, list) or not value:
        return None
    if len(value) == 1 and isinstance(value[0], list):
        return turns_in(value[0])
    if turns := _role_tuples(value):
        return turns
    items = [structure_in(item, "a turn") for item in value]
    objects = [{plain_name(str(key)) for key in item} for item in items if isinstance(item, dict)]
    if any(map(_is_turn, items)) or any(names >= {"role", "content"} for names in objects):
        return items
    if len(items) > 1 and all(_is_sharegpt(item) for item in items):
        return items
    roles = [sorted(str(role_of(name)) for name in names) for names in objects]
    if roles and all(pair == ["assistant", "user"] for pair in roles):
        return listed_turns(items, "a turn")
    return None


def _is_sharegpt(item: Any) -> bool:
    """Whatever its speaker is called."""
    keys = item.keys() if isinstance(item, dict) else ()
    return keys == {"from", "value"} and isinstance(item["value"], str)


def _role_tuples(items: list[Any]) -> list[Any] | None:
    """[["user", "Hi"], ["assistant", "Hello"]], or the same as objects of one key."""
    items = [list(*i.items()) if isinstance(i, dict) and len(i) == 1 else i for i in items]
    roles = {role_of(i[0]) if isinstance(i, list) and len(i) == 2 else None for i in items}
    if None in roles or not roles > {"user"}:
        return None
    return [{"role": role, "content": content} for role, content in items]


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {plain_name(str(key)): inner for key, inner in value.items()}
    key = speaker_key(fields)
    speaks = fields[key] in ("human", "ai") if key == "type" else role_of(fields.get(key))
    return bool(speaks) and not fields.keys().isdisjoint(BODY_KEYS)


def listed_turns(value: Any, what: str) -> list[Any]:
    """Of a field that can hold nothing else."""
    if isinstance(value, str) and (transcript := transcript_turns(value)):
        return transcript
    turns = None if is_blank(value) else unpacked(value, what)
    if isinstance(turns, dict):
        turns = turns_in(turns)
    if not isinstance(turns, list) or not turns:
        raise BadRow(f"{what} should be a list with at least one turn")
    return _role_tuples(turns) or [inner for turn in turns for inner in _unpaired(turn)]


def _unpaired(item: Any) -> list[Any]:
    """History, XTuner and ms-swift's ShareGPT hold a prompt and its answer in one item."""
    if isinstance(item, dict) and ("role" in item or "from" in item):
        return [item]
    item = structure_in(item, "a turn")
    if isinstance(item, list) and (turns := turns_in(item)):
        return turns
    if isinstance(item, list) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    if not is_pair(item):
        return [item]
    rest = by_plain_name(item)
    system, asked = take(rest, "system"), [take(rest, *PROMPT_NAMES), take(rest, "input")]
    answer = take(rest, *PAIRED_ANSWERS)
    asked = [text for text in asked if not is_blank(text)] or [""]
    question = asked[0] if len(asked) == 1 else "\n".join(map(str, asked))
    turns = [{"role": "system", "content": system}] if not is_blank(system) else []
    if answer is None and rest.keys().isdisjoint(FLAG_KEYS):
        return [*turns, {**rest, "role": "user", "content": question}]
    answered = {**rest, "role": "assistant", "content": answer}
    return [*turns, {"role": "user", "content": question}, answered]


def transcript_turns(text: str) -> list[Any] | None:
    """Anthropic's "Human: ... Assistant: ...". A last, empty "Assistant:" only asks for an answer."""
    first = SPEAKER_LINE.match(text)
    if not first or first[1] == "Assistant" or len(pieces := SPEAKER_LINE.split(text)) < 5:
        return None
    turns = [
        {"role": ROLES[speaker.lower()], "content": said}
        for speaker, said in zip(pieces[1::2], pieces[2::2], strict=True)
    ]
    return turns if turns[-1]["content"].strip() else turns[:-1]
