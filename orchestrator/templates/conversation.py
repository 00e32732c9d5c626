"""A row as every schema comes to it, and as a template takes it."""

from dataclasses import dataclass, field
from typing import Any


class BadRow(Exception):
    """Says what is wrong with one row; whoever catches it knows the file and line."""


Message = dict[str, Any]
"""Its keys are open, because a template may read any."""
Span = tuple[int, int]
"""Its start, and the place after its end."""


@dataclass(frozen=True)
class Mask:
    """What gets no loss in an answer: spans of characters, and the indices of calls."""

    content: tuple[Span, ...] = ()
    reasoning: tuple[Span, ...] = ()
    calls: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)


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
    masks: dict[int, Mask] = field(default_factory=dict)
    """By their indices, the assistant turns of which only a part is trained. `text` has index 0."""
    unused: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys inside its turns and their parts that nothing has read."""
    other_references: tuple[str, ...] = ()
    """In a test row, the answers that are as right as the last turn."""

    @property
    def answer(self) -> Message | None:
        """The last turn, if it is the assistant's."""
        ends_in_answer = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1] if ends_in_answer else None

    @property
    def prompt(self) -> list[Message]:
        return self.messages[:-1] if self.answer else self.messages
