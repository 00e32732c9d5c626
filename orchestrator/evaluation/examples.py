"""Reads a split's rows again as the items of a test, and writes their tokens for the workers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from orchestrator.data.readers.records import place
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.data.schemas.pairs import Pair, holds_pair, pair_of
from orchestrator.data.tokens.splits import Split
from orchestrator.data.tokens.tokenization import pair_sequence
from orchestrator.data.tokens.writer import token_batch
from orchestrator.errors import InputError
from orchestrator.evaluation.predictions import Example
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow, Conversation
from orchestrator.templates.tool_calls import answer_text
from trainers.batching.tokens import SCHEMA

ROWS_AT_ONCE = 4096


def read_examples(
    split: Split, template: ChatTemplate, positions: int | None = None, *, every_turn: bool = True
) -> list[Example]:
    """One for each row; but if `every_turn`, one for each answer of a conversation with tools."""
    examples = []
    for row, (file, record) in enumerate(split.records(range(split.counts.kept))):
        value, source = record.value(), place(file.path, record.line, record.item)
        raw = value if isinstance(value, dict) else {"messages": value}
        try:
            if split.counts.paired and holds_pair(value, file.layout):
                pair = pair_of(value, file.layout)
                example = Example(
                    source, raw, pair.asked.prompt, None, None, row, tools=pair.chosen.tools
                )
                examples.append(_with_pair(example, pair, template, positions))
                continue
            whole = conversation_of(value, for_test=True, layout=file.layout)
            for part in [*(_earlier_turns(whole) if every_turn else ()), whole]:
                example = Example(source, raw, part.prompt, None, part.gold, row, tools=part.tools)
                examples.append(_with_references(example, part, template, positions))
        except BadRow as problem:
            raise InputError(f"{source}: {problem}.") from None
    return [one for one in examples if not positions or len(one.prompt_tokens) < positions]


def _earlier_turns(whole: Conversation) -> Iterator[Conversation]:
    """Without tools, earlier answers are taken for context, such as worked examples."""
    if whole.tools or any(turn.get("tool_calls") for turn in whole.messages):
        for index, turn in enumerate(whole.messages[:-1]):
            if turn["role"] == "assistant" and index not in whole.untrained:
                yield Conversation(whole.messages[: index + 1], whole.tools)


def _with_references(
    example: Example, asked: Conversation, template: ChatTemplate, positions: int | None
) -> Example:
    others = (
        replace(asked, messages=[*asked.prompt, {"role": "assistant", "content": text}])
        for text in asked.other_references
    )
    whole = map(template.test_sequence, [asked, *others])
    sequences = tuple(sequence.head(positions or len(sequence)) for sequence in whole)
    calls = bool(asked.answer and asked.answer.get("tool_calls"))
    said = asked.answer["content"] if asked.answer else None
    return replace(
        example,
        reference=answer_text(template, asked) if calls else said,
        other_references=asked.other_references,
        calls_a_tool=calls,
        sequences=sequences,
    )


def _with_pair(
    example: Example, pair: Pair, template: ChatTemplate, positions: int | None
) -> Example:
    """Its two sides are scored as they would be trained."""
    whole = (pair_sequence(template, side) for side in (pair.chosen, pair.rejected))
    chosen, rejected = (sequence.head(positions or len(sequence)) for sequence in whole)
    example = _with_references(example, pair.asked, template, positions)
    return (
        replace(example, sequences=(chosen,), rejected=rejected)
        if rejected.labelled.any()
        else example
    )


def by_prompt(examples: Iterable[Example]) -> list[Example]:
    """Those that share a prompt become one, with all their references. Pairs only share their row."""
    groups: dict[object, list[Example]] = {}
    for example in examples:
        kind = (
            example.calls_a_tool,
            example.reference is None,
            repr(example.gold),
            bool(example.rejected),
        )
        groups.setdefault((example.prompt_tokens.tobytes(), kind), []).append(example)
    return [one for group in groups.values() for one in _joined(group)]


def _joined(group: list[Example]) -> list[Example]:
    if group[0].rejected:
        return [replace(one, row=group[0].row) for one in group]
    pairs = (zip(one.references, one.sequences, strict=False) for one in group)
    if not (sequences := {text: sequence for own in pairs for text, sequence in own}):
        return group[:1]
    first, *others = sequences
    changes = {"other_references": tuple(others), "sequences": tuple(sequences.values())}
    return [replace(group[0], reference=first, **changes)]  # type: ignore[arg-type]


def write_tokens(path: Path, examples: Sequence[Example]) -> Path:
    """A row for each. Its `line` is the example's row, which decides its draws."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_file(str(path), SCHEMA) as file:
        for first in range(0, len(examples), ROWS_AT_ONCE):
            some = [
                (sequence, (number, 0, one.row))
                for number, one in enumerate(examples[first : first + ROWS_AT_ONCE], first)
                for sequence in filter(None, (*one.sequences, one.rejected))
            ]
            file.write_batch(token_batch([s for s, _ in some], [origin for _, origin in some]))
    return path
