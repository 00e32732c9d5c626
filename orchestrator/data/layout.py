"""The names of a row's fields: the usual ones, and those that the config gives for a source."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.data_section import Source
from orchestrator.data.values import plain_name

CONVERSATION_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("instruction", "prompt", "query", "question", "problem", "user", "human")
RESPONSE_NAMES = ("output", "completion", "response", "answer", "solution", "assistant", "target")
# Each field of `data.columns`, and the names under which it is found unasked.
USUAL_NAMES = {
    "messages": CONVERSATION_NAMES,
    "prompt": PROMPT_NAMES,
    "input": ("input", "context"),
    "response": RESPONSE_NAMES,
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


@dataclass(frozen=True)
class Layout:
    """What the config says about a source's rows."""

    format: str = "auto"
    columns: dict[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    system: str | None = None
    """For rows that have no system prompt."""
    sheet: str | None = None

    @classmethod
    def of(cls, source: Source) -> "Layout":
        columns = source.columns.model_dump(exclude_none=True) if source.columns else {}
        return cls(
            source.format or "auto",
            {part: plain_name(name) for part, name in columns.items()},
            tuple(map(plain_name, source.ignore_fields or ())),
            source.system or None,
            source.sheet,
        )

    @property
    def named(self) -> dict[str, str]:
        return FORMATS.get(self.format, {}) | self.columns

    @property
    def known_names(self) -> frozenset[str]:
        return KNOWN_NAMES.union(self.columns.values())


AUTO = Layout()


def is_pair(item: Any) -> bool:
    """Whether it holds a prompt and perhaps its answer, and is no turn."""
    names = {plain_name(str(key)) for key in item} if isinstance(item, dict) else set()
    return names.isdisjoint(("role", "from", "speaker")) and not names.isdisjoint(
        (*PROMPT_NAMES, "input")
    )
