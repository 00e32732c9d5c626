"""Tools, the calls to them and their results, in any of their spellings."""

import re
from dataclasses import dataclass
from typing import Any

from orchestrator.data.schemas.flags import take_flag, unused_keys
from orchestrator.data.values import by_plain_name, is_blank, quoted, take, unpacked, without
from orchestrator.templates.conversation import BadRow, Message

Call = dict[str, Any]

CALL_TAG = "<tool_call>"
TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>\s*(?=<tool_call>|\Z)", re.DOTALL)
ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "tool_id")
# In a JSON schema, these may truly be null.
MAY_BE_NULL = ("default", "const")


@dataclass(frozen=True)
class Toolbox:
    """Arrow gives each object every key that any other has, as a null. Those are no arguments."""

    tools: list[Any] | None = None
    padded: bool = False
    """The row shows that it has been through Arrow, so that no null in it can be trusted."""
    ignored: tuple[str, ...] = ()
    """The row's data.ignore_fields."""

    @classmethod
    def of(cls, value: Any, *, padded: bool, ignored: tuple[str, ...]) -> "Toolbox":
        if value is None:
            return cls(None, padded, ignored)
        tools = _objects(value, '"tools"')
        lists_null = _has_null_property(tools)
        if lists_null or not _is_text(value):
            tools = _without_nulls(tools, () if padded or lists_null else MAY_BE_NULL)
        wrapped = [
            tool if "function" in tool and tool.get("type") else {"type": "function", "function": f}
            for tool in tools
            if (f := _function_of(tool, "each tool"))
        ]
        return cls(wrapped or None, padded or lists_null, ignored)

    def calls_in(self, value: Any, unused: set[str]) -> list[tuple[Call, bool | None]]:
        """Each with its flag."""
        calls = []
        for item in _objects(value, "a tool call"):
            inner = _function_of(item, "a tool call")
            rest = by_plain_name(item if inner is item else item | {"function": None} | inner)
            arguments = take(rest, "arguments", "parameters", "input", "args", "params", "kwargs")
            rest = without(rest, self.ignored)
            if arguments is None and any(isinstance(v, dict) and v for v in rest.values()):
                raise BadRow('a tool call holds an object, and no "arguments"; give it that name')
            if not isinstance(arguments, str | dict | None):
                raise BadRow(
                    'a tool call\'s "arguments" should be an object, or one written as text'
                )
            if isinstance(arguments, dict) and not _is_text(value):
                arguments = self._unpadded(arguments, inner["name"])
            arguments = {} if is_blank(arguments) else arguments
            named = next((rest[key] for key in (*ID_KEYS, "id") if key in rest), None)
            call = {"type": "function", "function": {"name": inner["name"], "arguments": arguments}}
            calls.append((call if named is None else {"id": named, **call}, take_flag(rest)))
            unused |= unused_keys(without(rest, ("name", "type", "id", *ID_KEYS)), of_answer=True)
        return calls

    def _unpadded(self, arguments: dict[str, Any], name: str) -> Any:
        if self.padded:
            return _without_nulls(arguments)
        functions = [tool["function"] for tool in self.tools or ()]
        function = next((f for f in functions if isinstance(f, dict) and f["name"] == name), {})
        return _as_declared(arguments, function.get("parameters"))


def _as_declared(value: Any, schema: Any) -> Any:
    """Without the nulls that its schema has no place for."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items")) for item in value]
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(value, dict) or not isinstance(properties, dict):
        return value
    return {
        key: _as_declared(inner, properties.get(key))
        for key, inner in value.items()
        if inner is not None
        or _takes_null(properties.get(key))
        or (isinstance(required, list) and key in required)
    }


def _takes_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds = [schema.get(key) for key in ("type", "anyOf", "oneOf")]
    return bool(schema.get("nullable")) or "null" in str(kinds)


def _without_nulls(value: Any, spared: tuple[str, ...] = ()) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, spared) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: _without_nulls(v, spared) for k, v in value.items() if v is not None or k in spared}


def _has_null_property(value: Any) -> bool:
    if isinstance(value, dict):
        properties = value.get("properties")
        if isinstance(properties, dict) and None in properties.values():
            return True
        value = list(value.values())
    return isinstance(value, list) and any(map(_has_null_property, value))


def _is_text(value: Any) -> bool:
    """Arrow pads nothing inside a string."""
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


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


def split_calls(content: Any) -> tuple[str, Any]:
    """ShareGPT's `function_call` turn: any reasoning and text; and the calls, bare or in tags."""
    if not isinstance(content, str) or content.lstrip().startswith(("{", "[")):
        return "", content
    _, closed, after = content.partition("</think>")
    rest = after.lstrip() if closed else content
    thought = content[: len(content) - len(rest)]
    if rest.startswith(("{", "[")) or CALL_TAG not in rest:
        return thought, rest
    start = place = rest.index(CALL_TAG)
    calls: list[Any] = []
    while place < len(rest):
        if not (found := TAGGED_CALL.match(rest, place)):
            raise BadRow("its calls should each end in </tool_call>, with no text after them")
        place, text = found.end(), found[1].strip()
        calls += _objects(text, "a tool call") if text.startswith("[") else [text]
    return thought + rest[:start].rstrip(), calls


def in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates write no ids, so that only its place ties a result to its call."""
    ordered, waiting, index = list(messages), list[Call](), 0
    made = {str(call.get("id")) for message in messages for call in message.get("tool_calls", ())}
    while index < len(messages):
        message, end = messages[index], index + 1
        if calls := message.get("tool_calls"):
            follows_calls = index and messages[index - 1].get("tool_calls")
            waiting = [*waiting, *calls] if follows_calls else calls
        elif message["role"] == "tool":
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            # Generated data makes ids up. One result of one call needs none.
            if not len(waiting) == end - index == 1 or _id_of(message, []) in made:
                ordered[index:end] = _matched(messages[index:end], waiting, index + 1)
            waiting = waiting[end - index :]
        index = end
    return ordered


def _matched(results: list[Message], calls: list[Call], number: int) -> list[Message]:
    ids = [str(call.get("id", "")) for call in calls]
    names = [call["function"]["name"] for call in calls]
    given = [_id_of(result, ids) for result in results]
    if calls and all(ids) and len(set(ids)) == len(ids) and any(given):
        if stray := next((key for key in given if key and key not in ids), None):
            raise BadRow(
                f"turn {number + given.index(stray)} is the result of {quoted(stray)}, and no call "
                'that waits for one has that id; mend its "tool_call_id"'
            )
        keys = ids
    else:
        keys, given = names, [str(result.get("name", "")) for result in results]
        if not all(name in names for name in given):
            return results
    if len(calls) == 1 or all(not key or [key] == keys[i : i + 1] for i, key in enumerate(given)):
        return results
    open_places = list(range(len(calls)))
    placed: dict[int, Message] = {}
    # A single result with no id belongs to the call that is left.
    for key, result in sorted(zip(given, results, strict=True), key=lambda pair: not pair[0]):
        fitting = [place for place in open_places if not key or keys[place] == key]
        if fitting and (key or len(fitting) == 1):
            placed[fitting[0]] = result
            open_places.remove(fitting[0])
    if sorted(placed) != list(range(len(results))):
        raise BadRow(
            f"the results from turn {number} on cannot be paired with their calls; "
            'give each call one result, with its "tool_call_id"'
        )
    return [placed[place] for place in range(len(results))]


def _id_of(result: Message, ids: list[str]) -> str:
    """A bare "id" may be the turn's own."""
    named = next((str(result[key]) for key in ID_KEYS if not is_blank(result.get(key))), "")
    return named or (own if (own := str(result.get("id", ""))) in ids else "")
