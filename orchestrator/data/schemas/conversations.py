"""A record of any schema becomes one conversation, or one piece of plain text."""

from typing import Any

from orchestrator.data.layout import AUTO, Layout, is_pair
from orchestrator.data.schemas.feedback import UNLESS_IGNORED
from orchestrator.data.schemas.flags import take_flag, unused_keys
from orchestrator.data.schemas.messages import Text, Turn, joined
from orchestrator.data.schemas.recognition import SEGMENTS, recognise
from orchestrator.data.schemas.row_flags import apply_row_flags, refuse_bad_answer
from orchestrator.data.schemas.row_turns import RowTurns
from orchestrator.data.schemas.tool_calls import in_order_of_calls
from orchestrator.data.values import as_text, by_plain_name, is_blank, quoted, unpacked, without
from orchestrator.templates.conversation import BadRow, Conversation, Mask, Message
from orchestrator.templates.reasoning import check_finished, split_thought

REFERENCE_NAMES = ("references", "answers")


class BareList(list[Any]):
    """A row that is nothing but a list."""


def conversation_of(
    record: Any, *, for_test: bool, layout: Layout = AUTO, last_only: bool = False
) -> Conversation:
    fields = without(fields_of(record), layout.ignored)
    parts = recognise(fields, layout, for_test=for_test)
    listed_name, references = _references(fields, parts) if for_test else ("", [])
    if references:
        fields, parts = fields | {listed_name: references[0]}, parts | {"response": listed_name}
    if "text" in parts:
        if for_test:
            raise BadRow("plain text asks nothing; a test row needs a prompt")
        whole = Turn("assistant", Text())
        flags = apply_row_flags(fields, parts, [whole])
        if not whole.is_trained:
            raise _nothing_trained(flags)
        return _plain_text(fields[parts["text"]], parts | flags, layout.ignored)

    if isinstance(listed := fields.get("messages"), BareList) and "messages" not in layout.named:
        _refuse_loose_pairs(listed)
    row = RowTurns(fields, parts, layout.ignored)
    turns = row.turns(for_test=for_test)
    flags = apply_row_flags(fields, parts, turns)
    turns = joined(row.with_system(turns))
    if turns[0].answers:
        raise BadRow(
            "the first turn is the assistant's, so it answers nothing; put a prompt before it"
        )
    if layout.system and turns[0].role != "system":
        turns.insert(0, Turn("system", Text(layout.system)))
    answers = [index for index, turn in enumerate(turns) if turn.answers]
    if answers and (turns[-1].answers or not for_test):
        refuse_bad_answer(fields, parts, turns[answers[-1]].content.text)
    if for_test and turns[-1].answers and not _is_a_reference(turns[-1]):
        while turns[-1].answers:
            turns.pop()
    messages = in_order_of_calls([turn.message for turn in turns])
    tools, parts, unused = row.toolbox.tools, parts | flags, frozenset(row.unused)
    if for_test:
        _check_answers(messages, [len(turns) - 1] if turns[-1].answers else [])
        unfit = (n for n, turn in enumerate(turns) if turn.answers and not _is_a_reference(turn))
        return Conversation(
            messages,
            tools,
            _gold(fields.get("gold")),
            frozenset(unfit),
            parts=parts,
            unused=unused,
            other_references=tuple(references[1:]),
        )

    if not answers:
        raise BadRow("has no assistant turn, so there is nothing to learn")
    trained = [index for index in answers[-1 if last_only else 0 :] if turns[index].is_trained]
    if not trained:
        raise _nothing_trained(flags)
    _check_answers(messages, trained)
    return Conversation(
        messages,
        tools,
        untrained=frozenset(answers).difference(trained),
        parts=parts,
        masks={index: mask for index in trained if (mask := turns[index].mask)},
        unused=unused,
    )


def _references(fields: dict[str, Any], parts: dict[str, str]) -> tuple[str, list[str]]:
    """A test row's field that lists right answers, and those."""
    for name in [parts["response"]] if "response" in parts else REFERENCE_NAMES:
        listed = fields.get(name)
        if isinstance(listed, list) and not any(isinstance(one, dict | list) for one in listed):
            return name, [as_text(one, quoted(name)) for one in listed if not is_blank(one)]
    return "", []


def fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, list) and record and all(isinstance(t, dict | list) for t in record):
        return {"messages": BareList(record)}
    if not isinstance(record, dict):
        raise BadRow('a row should be an object, with fields such as "messages"')
    return by_plain_name(record)


def _nothing_trained(row_flags: dict[str, str]) -> BadRow:
    advice = "so there is nothing to learn; data.skip_bad_rows=true leaves such rows out"
    if row_flags:
        names = " and ".join(map(quoted, row_flags.values()))
        return BadRow(f"{names} keeps it out of the loss, {advice}, or {UNLESS_IGNORED}")
    return BadRow(f"every answer that could be trained has weight 0, {advice}")


def _refuse_loose_pairs(items: list[Any]) -> None:
    """A system prompt on the first pair alone shows that the others go on from it."""
    if len(items) > 1 and all(map(is_pair, items)):
        first, *later = (not is_blank(by_plain_name(item).get("system")) for item in items)
        if not first or any(later):
            raise BadRow(
                "is a list of prompts with their answers; set data.format=messages if it is one "
                "conversation, or name the prompt's field in data.columns.prompt if each is a row"
            )


def _is_a_reference(answer: Turn) -> bool:
    """What is not fit to be trained is not fit to be scored against. Reasoning is never scored."""
    thought, mask = split_thought(answer.content.text)[0], answer.mask
    return answer.is_trained and not mask.calls and all(b <= len(thought) for _, b in mask.content)


def _check_answers(messages: list[Message], indices: list[int]) -> None:
    for index in indices:
        try:
            check_finished(messages[index])
        except BadRow as problem:
            raise BadRow(f"turn {index + 1}: {problem}") from None


def _plain_text(value: Any, parts: dict[str, str], ignored: tuple[str, ...]) -> Conversation:
    what = quoted(parts["text"])
    if is_blank(value):
        raise BadRow(f"{what} is empty")
    if parts["text"] != SEGMENTS:
        return Conversation([], text=as_text(value, what), parts=parts)
    segments, whole, unused = unpacked(value, what), Text(), set[str]()
    if not isinstance(segments, list) or not all(isinstance(item, dict) for item in segments):
        raise BadRow(f'{what} should be a list of objects with "text" and "label"')
    for segment in (without(by_plain_name(raw), ignored) for raw in segments):
        whole.add(as_text(segment.pop("text", None), 'a segment\'s "text"'), take_flag(segment))
        unused |= unused_keys(segment, of_answer=True)
    if not whole.trained.strip():
        raise BadRow("no segment of it is trained, so there is nothing to learn")
    masks = {0: Mask(tuple(whole.masked))} if whole.masked else {}
    return Conversation([], text=whole.text, parts=parts, masks=masks, unused=frozenset(unused))


def _gold(value: Any) -> dict[str, Any] | None:
    gold = None if is_blank(value) else unpacked(value, '"gold"')
    if not isinstance(gold, dict | None):
        raise BadRow('"gold" should be an object of the expected fields')
    return gold
