"""A preference row becomes two conversations, in which only what differs is trained."""

from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from orchestrator.data.layout import Layout
from orchestrator.data.schemas.conversations import conversation_of, fields_of
from orchestrator.data.schemas.preferences import CHOSEN, REJECTED, pair_in
from orchestrator.data.values import is_blank, quoted, without
from orchestrator.templates.conversation import BadRow, Conversation


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation
    fork: int
    """The index of the first turn that is no part of the prompt."""

    @property
    def asked(self) -> Conversation:
        """The prompt, with the first turn of the chosen answer."""
        return replace(self.chosen, messages=self.chosen.messages[: self.fork + 1])


def holds_pair(record: Any, layout: Layout) -> bool:
    fields = without(fields_of(record), layout.ignored)
    return not is_blank(fields.get(_names(fields, layout)[1] or ""))


def pair_of(record: Any, layout: Layout) -> Pair:
    fields = without(fields_of(record), layout.ignored)
    better, worse = _names(fields, layout)
    if worse is None:
        names = ", ".join(name[:40] for name in list(fields)[:8])
        raise BadRow(
            f'has no rejected answer; it has {names}. A pair needs "chosen" and "rejected", or '
            "data.columns={chosen: ..., rejected: ...}. For single answers, set train.objective=sft"
        )
    for name in (name for name in (better, worse) if name and is_blank(fields.get(name))):
        raise BadRow(f"{quoted(name)} is missing or empty")
    columns = without(layout.columns, (CHOSEN, REJECTED))
    named = replace(layout, columns=columns | {"response": CHOSEN})
    common = without(fields, (better or worse, worse))

    def read(answer: Any, other: Any) -> Conversation:
        row = common | ({} if answer is None else {CHOSEN: answer}) | {REJECTED: other}
        return conversation_of(row, for_test=False, layout=named)

    # ms-swift keeps the better answer where any row has its answer.
    first, second = fields[better] if better else None, fields[worse]
    pair = _forked(read(first, second), read(second, first or second))
    parts = pair.chosen.parts | {REJECTED: worse} | ({"response": better} if better else {})
    return pair._replace(chosen=replace(pair.chosen, parts=parts))


def _names(fields: dict[str, Any], layout: Layout) -> tuple[str | None, str | None]:
    better, worse = pair_in(fields)
    columns = layout.columns
    better = better or (CHOSEN if CHOSEN in fields else None)
    worse = columns.get(
        REJECTED, worse or (REJECTED if CHOSEN in fields and REJECTED in fields else None)
    )
    if not better and columns.get("response") in fields.keys() - {worse}:
        better = columns["response"]
    return columns.get(CHOSEN, better), worse


def _forked(chosen: Conversation, rejected: Conversation) -> Pair:
    ours, theirs = chosen.messages, rejected.messages
    if not (chosen.answer and rejected.answer):
        raise BadRow("each side of a pair should end in the assistant's answer")
    # An answer may be the beginning of the other, or the same.
    turns = zip(ours[:-1], theirs[:-1], strict=False)
    fork = len(list(takewhile(lambda both: both[0] == both[1], turns)))
    if {ours[fork]["role"], theirs[fork]["role"]} != {
        "assistant"
    } or chosen.tools != rejected.tools:
        raise BadRow(
            f"its two sides differ in turn {fork + 1}, before any answer; give both one prompt"
        )
    prompt = {index for index in range(fork) if ours[index]["role"] == "assistant"}

    def from_fork(side: Conversation) -> Conversation:
        if len(side.messages) - 1 in side.untrained or fork in side.untrained:
            raise BadRow("an answer of the pair has weight 0, so there is nothing to compare")
        masks = {index: mask for index, mask in side.masks.items() if index >= fork}
        return replace(side, untrained=side.untrained | prompt, masks=masks)

    return Pair(from_fork(chosen), from_fork(rejected), fork)
