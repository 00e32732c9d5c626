"""A record of any schema becomes one conversation, or one piece of plain text."""

from dataclasses import dataclass, field
from typing import Any, TypeGuard

from orchestrator.data.messages import Message, messages_of, tools_of
from orchestrator.data.schemas import AUTO, Layout, recognise
from orchestrator.data.values import BadRow, as_text, by_plain_name, is_blank, quoted, unpacked

__all__ = ["Conversation", "Message", "conversation_of"]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """OpenAI's: `content` is text, beside any `reasoning_content` and `tool_calls`."""
    tools: list[Any] | None = None
    gold: dict[str, Any] | None = None
    untrained: frozenset[int] = frozenset()
    """The indices of the assistant turns that get no loss."""
    text: str | None = None
    """For continued pretraining, in place of messages."""
    parts: dict[str, str] = field(default_factory=dict, compare=False)
    """The field of the record that each part came from."""

    @property
    def answer(self) -> Message | None:
        """The last turn, if it is the assistant's."""
        ends_in_answer = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1] if ends_in_answer else None

    @property
    def prompt(self) -> list[Message]:
        return self.messages[:-1] if self.answer else self.messages


def conversation_of(
    record: Any, *, for_test: bool, layout: Layout = AUTO, last_only: bool = False
) -> Conversation:
    return conversation_in(fields_of(record), for_test, layout, last_only)


def conversation_in(
    fields: dict[str, Any], for_test: bool, layout: Layout, last_only: bool
) -> Conversation:
    parts = recognise(fields, layout, for_test=for_test)
    values = {part: fields[name] for part, name in parts.items()}
    if "text" in parts:
        if for_test:
            raise BadRow("plain text asks nothing; a test row needs a prompt")
        if is_blank(values["text"]):
            raise BadRow(f"{quoted(parts['text'])} is empty")
        return Conversation([], text=as_text(values["text"], quoted(parts["text"])), parts=parts)

    if "messages" in parts:
        turns = _turns(values["messages"], quoted(parts["messages"]))
        if not is_blank(values.get("response")):
            turns.append({"role": "assistant", "content": values["response"]})
        messages, untrained = messages_of(turns)
    else:
        messages, untrained = _exchange(values, parts, for_test)
    if not is_blank(values.get("system")):
        system = {"role": "system", "content": as_text(values["system"], quoted(parts["system"]))}
        if messages[0]["role"] != "system":
            messages, untrained = [system, *messages], {index + 1 for index in untrained}
        elif messages[0]["content"] != system["content"]:
            raise BadRow(f"has a system turn and another {quoted(parts['system'])}; keep one")
    if messages[0]["role"] == "assistant":
        raise BadRow(
            "the first turn is the assistant's, so it answers nothing; put a prompt before it"
        )
    tools = tools_of(values["tools"]) if "tools" in values else None
    if for_test:
        return Conversation(messages, tools, _gold(fields.get("gold")), parts=parts)

    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadRow("has no assistant turn, so there is nothing to learn")
    if last_only:
        untrained.update(answers[:-1])
    if untrained.issuperset(answers):
        raise BadRow(
            "every answer that could be trained has weight 0, so there is nothing to learn"
        )
    return Conversation(messages, tools, untrained=frozenset(untrained), parts=parts)


def fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, list) and record and all(isinstance(turn, dict) for turn in record):
        return {"messages": record}
    if not isinstance(record, dict):
        raise BadRow('a row should be an object, with fields such as "messages"')
    return by_plain_name(record)


def _turns(value: Any, what: str) -> list[Any]:
    turns = None if is_blank(value) else unpacked(value, what)
    if not isinstance(turns, list) or not turns:
        raise BadRow(f"{what} should be a list with at least one turn")
    return [inner for turn in turns for inner in _unpaired(turn)]


def _unpaired(turn: Any) -> list[Any]:
    """History, and ms-swift's ShareGPT, hold a prompt and its answer in one item."""
    if isinstance(turn, dict) and "role" not in turn and "from" not in turn:
        pair = by_plain_name(turn)
        if pair.keys() in ({"human", "assistant"}, {"user", "assistant"}):
            turn = [pair.get("human", pair.get("user")), pair["assistant"]]
    if isinstance(turn, list) and len(turn) == 2:
        return [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    return [turn]


def _exchange(
    values: dict[str, Any], parts: dict[str, str], for_test: bool
) -> tuple[list[Message], set[int]]:
    """A prompt and its answer. Either may be a list of turns, as TRL writes them."""
    history, prompt, response = (values.get(part) for part in ("history", "prompt", "response"))
    turns = []
    if not is_blank(history) and history != "[]":
        turns += _turns(history, quoted(parts["history"]))
    given = range(0)
    if _holds_turns(prompt):
        turns += prompt
        given = range(len(messages_of(turns)[0]))
    else:
        asked = [
            as_text(values[part], quoted(parts[part]))
            for part in ("prompt", "input")
            if not is_blank(values.get(part))
        ]
        if not asked:
            raise BadRow(f"{quoted(parts['prompt'])} is empty")
        turns.append({"role": "user", "content": "\n".join(asked)})
    if _holds_turns(response):
        # Some sets repeat the prompt at the head of the answer.
        start = next((i for i, turn in enumerate(response) if turn == turns[-1]), -1) + 1
        turns += response[start:]
    elif isinstance(response, dict) and _holds_turns([response]):
        turns.append(response)
    elif not (for_test and is_blank(response)):
        answer = as_text(response, quoted(parts["response"]))
        turns.append({"role": "assistant", "content": answer})
    messages, untrained = messages_of(turns)
    return messages, untrained | {i for i in given if messages[i]["role"] == "assistant"}


def _holds_turns(value: Any) -> TypeGuard[list[Any]]:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = by_plain_name(value[0]).keys()
    return names >= {"from", "value"} or (
        "role" in names and not names.isdisjoint(("content", "tool_calls"))
    )


def _gold(value: Any) -> dict[str, Any] | None:
    gold = None if is_blank(value) else unpacked(value, '"gold"')
    if not isinstance(gold, dict | None):
        raise BadRow('"gold" should be an object of the expected fields')
    return gold
